// Package itemspec parses and validates the items in a JobCache's spec, without contacting any source.
// The controller and the plugin both use it.
package itemspec

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// maxName is the longest file name that Linux allows, in bytes.
const maxName = 255

// Item is one file or archive of a spec, parsed and with its defaults applied.
type Item struct {
	// Field is where the item is in the spec, such as "files[2]".
	Field string
	// Name is the item's name in the volume.
	Name string
	// URI is absolute, and has no fragment. It may hold a password or a signature.
	URI *url.URL
	// Secret is the name of the item's Secret, or "".
	Secret string
	// ServiceAccount is the name of the ServiceAccount whose cloud identity reaches the source, or "".
	ServiceAccount string
	// SHA256 is in lower-case hex, or "".
	SHA256 string
	// Digest is a digest of another algorithm from the URI's fragment, such as "sha512:HEX", or "".
	Digest string

	Include, Exclude []string
	Archive          bool
	StripComponents  int
	OnClasspath      bool
	OnDemand         bool
	Streaming        bool
	// MountPath is clean, or "".
	MountPath string
	// Hub has no commit. It is zero unless the item goes in the Hugging Face cache.
	Hub content.HubPlace
}

// Parse parses a spec's items, files first. On fault.InvalidSpec it still returns the valid ones.
func Parse(spec *v1alpha1.JobCacheSpec, defaultBaseURI string) ([]Item, error) {
	var items []Item
	var failures []error
	fields := map[string]string{}
	add := func(item Item, given v1alpha1.Item) {
		err := item.parse(given, cmp.Or(spec.BaseURI, defaultBaseURI))
		folded := strings.ToLower(item.Name)
		if other, taken := fields[folded]; err == nil && taken {
			err = fault.New(fault.InvalidSpec, "its name %q is also that of %s, ignoring case; "+
				"give one of them another name", item.Name, other)
		}
		if err == nil {
			err = item.parsePlaces(spec, given, items)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", item.Field, err))
			return
		}
		fields[folded] = item.Field
		items = append(items, item)
	}
	for i, file := range spec.Files {
		add(Item{
			Field:    fmt.Sprintf("files[%d]", i),
			OnDemand: file.FetchPolicy == v1alpha1.OnDemand, Streaming: file.FetchPolicy == v1alpha1.Streaming,
			Include: file.Include, Exclude: file.Exclude,
		}, file.Item)
	}
	for i, archive := range spec.Archives {
		add(Item{
			Field: fmt.Sprintf("archives[%d]", i), Archive: true, StripComponents: int(archive.StripComponents),
		}, archive.Item)
	}
	if spec.HubCache && len(failures) == 0 && !slices.ContainsFunc(items, func(i Item) bool { return i.Hub.Repository != "" }) {
		return items, errNoHubItem
	}
	return items, WorstFailure(failures)
}

func (i *Item) parse(given v1alpha1.Item, baseURI string) error {
	uri, afterHash, err := source.ParseURI(given.URI, baseURI)
	if err != nil {
		return err
	}
	fragment, err := source.ParseFragment(schemes.TakeVersion(uri, afterHash))
	if err != nil {
		return err
	}
	i.URI = uri
	givenName := cmp.Or(strings.TrimSpace(given.Name), fragment.Name)
	i.Name = cmp.Or(givenName, schemes.DefaultName(uri))
	if err := i.parseDigests(given.SHA256, fragment); err != nil {
		return err
	}
	filtered := len(i.Include)+len(i.Exclude) > 0
	if looksLikeWebDirectory(uri) && (filtered || givenName == "" && !i.Archive && !i.Checksummed()) {
		return fault.New(fault.InvalidSpec, "the URI looks like a directory, and HTTP cannot list one; "+
			"list each file, or an archive of them; if the URI does give one file, set the item's name")
	}
	i.ServiceAccount = given.ServiceAccountName
	if given.SecretRef != nil {
		i.Secret = given.SecretRef.Name
	}
	if problem := nameProblem(i.Name); problem != "" {
		return fault.New(fault.InvalidSpec, "the name %q %s; set the item's name", i.Name, problem)
	}
	i.OnClasspath = given.Classpath
	if i.OnClasspath && (strings.Contains(i.Name, ":") || i.Name == "*") {
		return fault.New(fault.InvalidSpec, "the name %q cannot be on a class path, where : and * have a meaning; "+
			"set the item's name", i.Name)
	}
	_, err = pathfilter.New(i.Include, i.Exclude)
	return err
}

// parseDigests reads the item's field sha256, and the digests in its URI.
func (i *Item) parseDigests(field string, fragment source.Fragment) error {
	field = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(field)), "sha256:")
	i.SHA256 = cmp.Or(field, fragment.SHA256)
	i.Digest = fragment.Digest
	switch {
	case fragment.SHA256 != "" && fragment.SHA256 != i.SHA256:
		return fault.New(fault.InvalidSpec, "its sha256 is %.64s, but its URI ends in #sha256=%s; remove the wrong one",
			field, fragment.SHA256)
	case i.Digest != "" && (i.URI.Scheme == "hf" || i.URI.Scheme == "oci"):
		return fault.New(fault.InvalidSpec, "%s:// files are verified with the source's own digests, "+
			"and take no other than sha256; remove #%s=", i.URI.Scheme, i.DigestName())
	case i.OnDemand && i.Checksummed():
		return fault.New(fault.InvalidSpec, "%s cannot be checked with fetchPolicy OnDemand, "+
			"which never has the whole file; remove one of the two", i.DigestName())
	}
	return nil
}

// Checksummed reports whether the spec has a digest of the whole file.
func (i *Item) Checksummed() bool { return i.SHA256 != "" || i.Digest != "" }

// DigestName returns the algorithm of a checksummed item's digest.
func (i *Item) DigestName() string {
	name, _, _ := strings.Cut(cmp.Or(i.Digest, "sha256"), ":")
	return name
}

func looksLikeWebDirectory(uri *url.URL) bool {
	return (uri.Scheme == "http" || uri.Scheme == "https") && uri.Host != "" && uri.RawQuery == "" &&
		(uri.Path == "" || strings.HasSuffix(uri.EscapedPath(), "/"))
}

func nameProblem(name string) string {
	switch {
	case name == "" || name == "." || name == "..":
		return "is not a valid file name"
	case strings.Contains(name, "/"):
		return "has a slash, but all items are at the top of the volume"
	case strings.Contains(name, ","):
		return "has a comma, which would split it in JOBCACHE_FILES or JOBCACHE_ARCHIVES"
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return "is not printable text"
	case len(name) > maxName:
		return fmt.Sprintf("is longer than %d bytes", maxName)
	case strings.EqualFold(name, v1alpha1.ManifestName):
		return "is reserved for the volume's manifest"
	}
	return ""
}

// WorstFailure picks which of the items' failures to report, ignoring nil ones. It reports an unreachable source only
// if there is nothing else, since any other failure needs the user to act.
func WorstFailure(failures []error) error {
	var chosen error
	count := 0
	for _, failure := range failures {
		if failure == nil {
			continue
		}
		count++
		if chosen == nil || Unreachable(chosen) && !Unreachable(failure) {
			chosen = failure
		}
	}
	if count > 1 {
		return fmt.Errorf("%w (%d items fail in all)", chosen, count)
	}
	return chosen
}

// Unreachable reports whether an item failed because its source could not be reached.
func Unreachable(err error) bool { return fault.ReasonOf(err) == fault.SourceUnavailable }
