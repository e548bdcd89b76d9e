package report

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	diskInterval = 2 * time.Second
	// remindAfter is less than the hour for which the API server keeps an event.
	remindAfter = 20 * time.Minute
)

// Disks puts an event on the Node when a disk goes offline, and when it is back.
type Disks struct {
	NodeName string
	Stats    func() store.Stats
	Client   client.Reader
	Events   events.EventRecorder
}

// Start reports until ctx ends.
func (d *Disks) Start(ctx context.Context) error {
	warned := map[string]time.Time{}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		for _, disk := range d.Stats().Disks {
			last, down := warned[disk.Name]
			switch {
			case disk.Err != nil && time.Since(last) > remindAfter:
				what := "takes no new entries: " + disk.Err.Error()
				if d.event(ctx, corev1.EventTypeWarning, v1alpha1.ReasonDiskUnavailable, disk.Name, what) {
					warned[disk.Name] = time.Now()
				}
			case disk.Err == nil && down:
				d.event(ctx, corev1.EventTypeNormal, v1alpha1.ReasonDiskAvailable, disk.Name, "takes entries again")
				delete(warned, disk.Name)
			}
		}
	}, diskInterval)
	return nil
}

func (d *Disks) event(ctx context.Context, kind, reason, disk, what string) (sent bool) {
	var node corev1.Node
	if d.Client.Get(ctx, client.ObjectKey{Name: d.NodeName}, &node) != nil {
		return false
	}
	// Events that differ only in their note are merged, so the action names the disk.
	action, note := text.Clip("Check "+disk, 128), text.Clip("The cache disk "+disk+" "+what, text.MaxEventNote)
	d.Events.Eventf(&node, nil, kind, reason, action, "%s", note)
	return true
}
