package revision

import (
	"path"
	"strings"

	"github.com/jobcache/jobcache/internal/source"
)

// Classpath is what the item will add to the class path, as far as the spec tells. It is not sure of what may be a directory.
func (r *Request) Classpath() (entries []string, sure bool) {
	switch {
	case !r.classpath:
		return nil, true
	case r.Archive || isJar(r.uri.Path):
		return []string{r.Name}, true
	case strings.HasSuffix(r.uri.Path, "/"):
		return []string{r.Name + "/*"}, false
	}
	return []string{r.Name}, false
}

// classpathOf is what the item adds to the class path. Java finds a directory's classes and resources under dir, and its jars only under dir/*.
func (r *Request) classpathOf(found source.Resolution) (entries []string, err error) {
	if !r.classpath {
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
