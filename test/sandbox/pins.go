package sandbox

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Pin is a job's pin as the controller stores it, with the fields that tests need.
type Pin struct {
	Job                struct{ ID, Namespace, Kind, Name string }
	JobCache, Revision string

	ConfigMap *corev1.ConfigMap `json:"-"`
}

// Pins returns the pins of a namespace's jobs to one JobCache.
func (c *Cluster) Pins(ctx context.Context, namespace, jobCache string) ([]Pin, error) {
	var list corev1.ConfigMapList
	if err := c.Client.List(ctx, &list, client.InNamespace(Release), client.MatchingLabels{"jobcache.dev/kind": "pin"}); err != nil {
		return nil, err
	}
	var pins []Pin
	for _, object := range list.Items {
		pin := Pin{ConfigMap: &object}
		if err := json.Unmarshal([]byte(object.Data["pin.json"]), &pin); err != nil {
			return nil, fmt.Errorf("ConfigMap %s: %w", object.Name, err)
		}
		if pin.Job.Namespace == namespace && pin.JobCache == jobCache {
			pins = append(pins, pin)
		}
	}
	return pins, nil
}

func (p Pin) String() string { return fmt.Sprintf("%s/%s at %s", p.Job.Kind, p.Job.Name, p.Revision) }
