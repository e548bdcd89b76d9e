package source

import "github.com/jobcache/jobcache/internal/content"

// Expected is what an item's spec says of its file. The zero value says nothing.
type Expected struct {
	// Name is the item's. HTTP refuses a web page unless this is a page's name.
	Name string `json:"name,omitempty"`
	// Archive is true if the file is to be unpacked.
	Archive bool `json:"archive,omitempty"`
	// Checksummed is true if the caller verifies the whole file against a digest. HTTP then ignores validators.
	Checksummed bool `json:"checksummed,omitempty"`
}

// ExpectedOf returns what is expected of a pinned item.
func ExpectedOf(item content.Item) Expected {
	return Expected{Name: item.Name, Archive: item.Kind == content.Archive, Checksummed: item.SHA256 != ""}
}
