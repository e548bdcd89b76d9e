package revision

import (
	"path"
	"strings"

	"github.com/jobcache/jobcache/internal/source"
)

// Classpath returns what the item will add to the class path, judging by the spec alone. sure is false if the item may
// be a directory, since the result then depends on its files.
func (r *Request) Classpath() (entries []string, sure bool) {
	switch {
	case !r.OnClasspath:
		return nil, true
	case r.Archive || isJar(r.URI.Path):
		return []string{r.Name}, true
	case strings.HasSuffix(r.URI.Path, "/"):
		return []string{r.Name + "/*"}, false
	}
	return []string{r.Name}, false
}

// classpathOf returns what the item adds to the class path. Java finds a directory's classes and resources under dir,
// but its jars only under dir/*.
func (r *Request) classpathOf(found source.Resolution) (entries []string, err error) {
	if !r.OnClasspath {
		return nil, nil
	}
	var jars, others bool
	for blob, err := range blobsOf(found) {
		if err != nil {
			return nil, err
		}
		if found.Directory && !strings.Contains(blob.Path, "/") && isJar(blob.Path) {
			jars = true
		} else {
			others = true
		}
	}
	if !jars || others {
		entries = append(entries, r.Name)
	}
	if jars {
		entries = append(entries, r.Name+"/*")
	}
	return entries, nil
}

func isJar(name string) bool { return strings.EqualFold(path.Ext(name), ".jar") }
