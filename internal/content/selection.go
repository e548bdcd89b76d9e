package content

// SelectionDigestPrefix comes before the Digest of a blob that has a Selection. An agent that does not know
// selections then refuses the blob, where it would otherwise store the wrong files under the entry's key.
const SelectionDigestPrefix = "selected-"

// Selection says which members of a packed blob are served.
type Selection struct {
	// Root is the top-level directory of the archive whose contents are served. It is empty for the whole archive.
	Root string `json:"root,omitempty"`
	// Include and Exclude are the item's patterns. They are matched against paths below Root.
	Include []string `json:"include,omitempty"`
	Exclude []string `json:"exclude,omitempty"`
	// Overlay marks a layer of a container image. Its members replace those of the layers that are listed
	// before it, and its whiteout files delete them.
	Overlay bool `json:"overlay,omitempty"`
}
