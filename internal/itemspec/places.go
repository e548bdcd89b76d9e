package itemspec

import (
	"cmp"
	"path"
	"strings"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/hf"
)

var errNoHubItem = fault.New(fault.InvalidSpec, "hubCache is set, but files has no hf:// URI; list one, or remove hubCache")

// MountPath is where a spec's labelled pods see the items.
func MountPath(spec *v1alpha1.JobCacheSpec) string {
	return path.Clean(cmp.Or(spec.MountPath, v1alpha1.DefaultMountPath))
}

// parsePlaces sets where pods find the item besides under its name, and checks that against the earlier items.
func (i *Item) parsePlaces(spec *v1alpha1.JobCacheSpec, given v1alpha1.Item, earlier []Item) (err error) {
	if given.MountPath != "" {
		i.MountPath = path.Clean(given.MountPath)
		if overlap(i.MountPath, MountPath(spec)) {
			return fault.New(fault.InvalidSpec, "its mountPath %s overlaps %s, where all items are; "+
				"choose another, or set the spec's mountPath", i.MountPath, MountPath(spec))
		}
	}
	if spec.HubCache && strings.EqualFold(i.Name, v1alpha1.HubCacheName) {
		return fault.New(fault.InvalidSpec, "the name %q is taken by hubCache; set the item's name", i.Name)
	}
	if spec.HubCache && i.URI.Scheme == "hf" && !i.Archive {
		if i.Hub, err = hf.CachePlace(i.URI); err != nil {
			return err
		}
	}
	for _, other := range earlier {
		if i.MountPath != "" && other.MountPath != "" && overlap(i.MountPath, other.MountPath) {
			return fault.New(fault.InvalidSpec, "its mountPath %s overlaps %s, which is that of %s; choose another",
				i.MountPath, other.MountPath, other.Field)
		}
		sameRef := i.Hub.Repository != "" && i.Hub.Repository == other.Hub.Repository && i.Hub.Ref == other.Hub.Ref
		if sameRef && overlap(path.Join("/repository", i.Hub.Path), path.Join("/repository", other.Hub.Path)) {
			return fault.New(fault.InvalidSpec, "with hubCache, it cannot name the same part of a repository as %s; "+
				"make one item of the two, and choose its files with include", other.Field)
		}
	}
	return nil
}

// overlap reports whether two clean paths are the same, or one is below the other.
func overlap(a, b string) bool {
	return strings.HasPrefix(a+"/", b+"/") || strings.HasPrefix(b+"/", a+"/")
}
