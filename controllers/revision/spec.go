package revision

import (
	"cmp"
	"fmt"
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// maxName is the longest file name that Linux allows, in bytes.
const maxName = 255

// Request is one item of a spec, made sense of.
type Request struct {
	Name    string
	Archive bool

	field    string
	uri      *url.URL
	location Location
	sha256   string
	// digest is one of another algorithm that the URI carries, as in "sha512:HEX".
	digest          string
	stripComponents int
	classpath       bool
	onDemand        bool
	// previous is what the last check found for an HTTP item, or nil.
	previous *Item
	// sameURI is what the last check found under this name and URI, at any source. It is zero if there was nothing.
	sameURI Item
	// lastRevision names the object of the revision that sameURI is from.
	lastRevision string
}

// Parse reads a spec's items, files first. On fault.InvalidSpec it still returns those that made sense.
func Parse(spec *v1alpha1.JobCacheSpec, defaultBaseURI string) ([]Request, error) {
	var requests []Request
	var failures []error
	fields := map[string]string{}
	add := func(request Request, item v1alpha1.Item) {
		err := request.parse(item, cmp.Or(spec.BaseURI, defaultBaseURI))
		folded := strings.ToLower(request.Name)
		if other, taken := fields[folded]; err == nil && taken {
			err = fault.New(fault.InvalidSpec, "its name %q is also that of %s, ignoring case; give one of them another name", request.Name, other)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", request.field, err))
			return
		}
		fields[folded] = request.field
		requests = append(requests, request)
	}
	for i, file := range spec.Files {
		add(Request{
			field:    fmt.Sprintf("files[%d]", i),
			onDemand: file.FetchPolicy == v1alpha1.OnDemand, location: Location{Include: file.Include, Exclude: file.Exclude},
		}, file.Item)
	}
	for i, archive := range spec.Archives {
		add(Request{field: fmt.Sprintf("archives[%d]", i), Archive: true, stripComponents: int(archive.StripComponents)}, archive.Item)
	}
	return requests, worst(failures)
}

func (r *Request) parse(item v1alpha1.Item, baseURI string) error {
	uri, afterHash, err := source.ParseURI(item.URI, baseURI)
	if err != nil {
		return err
	}
	fragment, err := source.ParseFragment(afterHash)
	if err != nil {
		return err
	}
	r.uri, r.location.URI = uri, uri.String()
	givenName := cmp.Or(strings.TrimSpace(item.Name), fragment.Name)
	r.Name = cmp.Or(givenName, schemes.DefaultName(uri))
	if err := r.parseDigests(item.SHA256, fragment); err != nil {
		return err
	}
	if looksLikeWebDirectory(uri) && (r.location.filtered() || givenName == "" && !r.Archive && !r.checksummed()) {
		return fault.New(fault.InvalidSpec, "the URI looks like a directory, and HTTP cannot list one; "+
			"list each file, or an archive of them; if the URI does give one file, set the item's name")
	}
	if item.SecretRef != nil {
		r.location.Secret = item.SecretRef.Name
	}
	if problem := nameProblem(r.Name); problem != "" {
		return fault.New(fault.InvalidSpec, "the name %q %s; set the item's name", r.Name, problem)
	}
	if r.classpath = item.Classpath; r.classpath && (strings.Contains(r.Name, ":") || r.Name == "*") {
		return fault.New(fault.InvalidSpec, "the name %q cannot be on a class path, where : and * have a meaning; set the item's name", r.Name)
	}
	_, err = r.location.filter()
	return err
}

// parseDigests reads the item's field sha256, and the digests in its URI.
func (r *Request) parseDigests(field string, fragment source.Fragment) error {
	field = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(field)), "sha256:")
	r.sha256, r.digest = cmp.Or(field, fragment.SHA256), fragment.Digest
	switch {
	case fragment.SHA256 != "" && fragment.SHA256 != r.sha256:
		return fault.New(fault.InvalidSpec, "its sha256 is %.64s, but its URI ends in #sha256=%s; remove the wrong one", field, fragment.SHA256)
	case r.digest != "" && (r.uri.Scheme == "hf" || r.uri.Scheme == "oci"):
		return fault.New(fault.InvalidSpec, "%s:// files are verified with the source's own digests, and take no other than sha256; remove #%s=",
			r.uri.Scheme, r.digestName())
	case r.onDemand && r.checksummed():
		return fault.New(fault.InvalidSpec, "%s cannot be checked with fetchPolicy OnDemand, which never has the whole file; remove one of the two",
			r.digestName())
	}
	return nil
}

// checksummed reports whether the spec has a digest of the whole file.
func (r *Request) checksummed() bool { return r.sha256 != "" || r.digest != "" }

// digestName is the algorithm of a checksummed request.
func (r *Request) digestName() string {
	name, _, _ := strings.Cut(cmp.Or(r.digest, "sha256"), ":")
	return name
}

func looksLikeWebDirectory(uri *url.URL) bool {
	return (uri.Scheme == "http" || uri.Scheme == "https") && uri.Host != "" && uri.RawQuery == "" &&
		(uri.Path == "" || strings.HasSuffix(uri.EscapedPath(), "/"))
}

func nameProblem(name string) string {
	switch {
	case name == "" || name == "." || name == "..":
		return "cannot be a file's"
	case strings.Contains(name, "/"):
		return "has a slash, but items lie side by side in the volume"
	case strings.Contains(name, ","):
		return "has a comma, which would split it in JOBCACHE_FILES or JOBCACHE_ARCHIVES"
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return "is not printable text"
	case len(name) > maxName:
		return fmt.Sprintf("is longer than %d bytes", maxName)
	case strings.EqualFold(name, v1alpha1.ManifestName):
		return "is that of the volume's manifest"
	}
	return ""
}

// worst picks the failure to report. An unreachable source comes last, since any other failure needs the user.
func worst(failures []error) error {
	var chosen error
	count := 0
	for _, failure := range failures {
		if failure == nil {
			continue
		}
		count++
		if chosen == nil || unreachable(chosen) && !unreachable(failure) {
			chosen = failure
		}
	}
	if count > 1 {
		return fmt.Errorf("%w (%d items fail in all)", chosen, count)
	}
	return chosen
}

func unreachable(err error) bool { return fault.ReasonOf(err) == fault.SourceUnavailable }
