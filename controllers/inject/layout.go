package inject

import (
	"context"
	"fmt"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/itemspec"
	"github.com/jobcache/jobcache/internal/job"
)

// checkPatience is how long an admission may wait for the first check of an edited spec.
const checkPatience = 4 * time.Second

// layout is all that a pod's spec says of one JobCache's volume.
type layout struct {
	jobCache, mountPath string
	// files, archives and classpath are relative to mountPath.
	files, archives, classpath []string
	linked                     bool
	// mounts has "NAME:PATH" for each item with a mountPath. A path has no colon.
	mounts   []string
	hubCache bool
	// needsClasspath is set even if the classpath items are among those left out.
	needsClasspath bool
	// invalid is why the spec's items are not all here, if they are not.
	invalid error
	// guessed is set if the JobCache does not exist, or is not shared with the pod.
	guessed bool
	// strategy is empty if the job has outlived the JobCache.
	strategy v1alpha1.PlacementStrategy
}

func (l *layout) add(name string, archive bool, classpath []string) {
	if archive {
		l.archives = append(l.archives, name)
	} else {
		l.files = append(l.files, name)
	}
	l.classpath = append(l.classpath, classpath...)
	l.needsClasspath = l.needsClasspath || len(classpath) > 0
}

func (l *layout) addMountPath(name, mountPath string) {
	if mountPath != "" {
		l.mounts = append(l.mounts, name+":"+mountPath)
	}
}

// hubCaches has the name of the Hugging Face cache, if the volume has one.
func (l *layout) hubCaches() []string {
	if !l.hubCache {
		return nil
	}
	return []string{v1alpha1.HubCacheName}
}

func (l *layout) names() []string { return slices.Concat(l.files, l.archives) }

// links are the names that also appear in the working directory.
func (l *layout) links() []string {
	if !l.linked {
		return nil
	}
	return l.names()
}

func (l *layout) paths(names []string) (paths []string) {
	for _, name := range names {
		paths = append(paths, path.Join(l.mountPath, name))
	}
	return paths
}

func layoutOf(record *revision.Record) layout {
	l := layout{mountPath: record.MountPath, linked: record.WorkingDirLinks}
	for _, item := range record.Items {
		l.add(item.Name, item.Kind == content.Archive, item.Classpath)
		l.addMountPath(item.Name, item.MountPath)
		l.hubCache = l.hubCache || item.Hub.Repository != ""
	}
	return l
}

// layout is that of the job's pinned revision if it has one, and else that of the spec as it is now.
// If there is neither, it is empty and marked as guessed.
func (w *Webhook) layout(ctx context.Context, podsJob content.Job, name string, waitUntil time.Time) (l layout, err error) {
	key := job.Resolve(podsJob.Namespace, name)
	jc := &v1alpha1.JobCache{}
	defer func() {
		l.jobCache, l.strategy = name, jc.Spec.Placement.Strategy
		if l.guessed { // A gate cannot be added later, and the placer reads the real strategy.
			l.strategy = v1alpha1.SoftAffinity
		}
	}()
	if err := share.Check(ctx, w.Client.Live, podsJob.Namespace, name); fault.ReasonOf(err) == fault.NotFound {
		return layout{guessed: true}, nil
	} else if err != nil {
		return layout{}, err
	}
	pinned, unpinned := w.Pinner.Cached(ctx, podsJob, name)
	if unpinned == nil && pinned.Committed {
		return layoutOf(pinned.Record), client.IgnoreNotFound(w.Client.Get(ctx, key, jc))
	}
	unread := w.Client.Live.Get(ctx, key, jc) // live, as it is often applied a moment before its pods
	if unread != nil && !apierrors.IsNotFound(unread) {
		return layout{}, unread
	}
	// A pin that is too new for the cache has the spec's own layout, if the spec was never edited.
	if unpinned == nil || jc.Generation != 1 {
		if pinned, err := w.Pinner.Live(ctx, podsJob, name); err == nil {
			return layoutOf(pinned.Record), nil
		}
	}
	if unread != nil {
		return layout{guessed: true}, nil
	}
	return w.layoutOfSpec(ctx, jc, waitUntil)
}

func (w *Webhook) layoutOfSpec(ctx context.Context, jc *v1alpha1.JobCache, waitUntil time.Time) (layout, error) {
	// An invalid spec admits the pod all the same, if it can start when the spec is mended.
	requests, invalid := revision.Parse(&jc.Spec, w.BaseURI)
	if invalid != nil && jc.Spec.WorkingDirLinks {
		return layout{}, fmt.Errorf("JobCache %q has workingDirLinks, so its spec must be mended before its pods are created: %w", jc.Name, invalid)
	}
	if invalid != nil && (slices.ContainsFunc(jc.Spec.Files, func(file v1alpha1.File) bool { return file.MountPath != "" }) ||
		slices.ContainsFunc(jc.Spec.Archives, func(archive v1alpha1.Archive) bool { return archive.MountPath != "" })) {
		return layout{}, fmt.Errorf("JobCache %q has an item with a mountPath, so its spec must be mended before its pods are created: %w", jc.Name, invalid)
	}
	l := layout{
		mountPath: itemspec.MountPath(&jc.Spec), invalid: invalid,
		linked: jc.Spec.WorkingDirLinks, hubCache: jc.Spec.HubCache,
		needsClasspath: slices.ContainsFunc(jc.Spec.Files, func(file v1alpha1.File) bool { return file.Classpath }) ||
			slices.ContainsFunc(jc.Spec.Archives, func(archive v1alpha1.Archive) bool { return archive.Classpath }),
	}
	unsure := false
	for _, request := range requests {
		classpath, sure := request.Classpath()
		l.add(request.Name, request.Archive, classpath)
		l.addMountPath(request.Name, request.MountPath)
		unsure = unsure || !sure
	}
	if unsure && invalid == nil {
		if record := w.checked(ctx, jc, waitUntil); record != nil {
			return layoutOf(record), nil
		}
	}
	return l, nil
}

// checked returns what the last check of this very spec found, if anything. It is worth a short wait: a wrong guess costs the pod two minutes.
func (w *Webhook) checked(ctx context.Context, jc *v1alpha1.JobCache, waitUntil time.Time) *revision.Record {
	key, now := client.ObjectKeyFromObject(jc), jc.DeepCopy()
	current := func() bool { return now.UID == jc.UID && now.Status.ObservedGeneration == jc.Generation }
	patient, cancel := context.WithDeadline(ctx, waitUntil)
	defer cancel()
	_ = wait.PollUntilContextCancel(patient, 20*time.Millisecond, true, func(context.Context) (bool, error) {
		return current() || w.Client.Get(ctx, key, now) == nil && current(), nil
	})
	if !current() || !revision.Resolved(now) {
		return nil
	}
	record, err := w.Pinner.Revisions.Load(ctx, key, now.Status.Revision)
	if err != nil {
		return nil
	}
	return record
}
