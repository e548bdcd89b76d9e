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

	field           string
	uri             *url.URL
	location        Location
	sha256          string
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
	uri, fragment, err := source.ParseURI(item.URI, baseURI)
	if err != nil {
		return err
	}
	r.uri, r.location.URI = uri, uri.String()
	r.Name = cmp.Or(strings.TrimSpace(item.Name), fragment, schemes.DefaultName(uri))
	r.sha256 = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(item.SHA256)), "sha256:")
	if item.SecretRef != nil {
		r.location.Secret = item.SecretRef.Name
	}
	if problem := nameProblem(r.Name); problem != "" {
		return fault.New(fault.InvalidSpec, "the name %q %s; set the item's name", r.Name, problem)
	}
	if r.classpath = item.Classpath; r.classpath && (strings.Contains(r.Name, ":") || r.Name == "*") {
		return fault.New(fault.InvalidSpec, "the name %q cannot be on a class path, where : and * have a meaning; set the item's name", r.Name)
	}
	if r.onDemand && r.sha256 != "" {
		return fault.New(fault.InvalidSpec, "sha256 cannot be checked with fetchPolicy OnDemand, which never has the whole file; remove one of the two")
	}
	_, err = r.location.filter()
	return err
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
