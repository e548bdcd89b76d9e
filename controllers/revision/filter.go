package revision

import "github.com/jobcache/jobcache/internal/pathfilter"

// filter returns the test that a directory's files must pass.
func (l Location) filter() (pathfilter.Filter, error) { return pathfilter.New(l.Include, l.Exclude) }

func (l Location) filtered() bool { return len(l.Include)+len(l.Exclude) > 0 }
