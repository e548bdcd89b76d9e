// Package prefetch sets a JobCache's spec.prefetch, and waits for the nodes.
package prefetch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/plugin/session"
	"github.com/jobcache/jobcache/plugin/status"
)

// Options are the command's flags and arguments. A nil field leaves the JobCache's setting unchanged.
type Options struct {
	Name     string
	Selector *string
	// Nodes is the number of nodes to fill, or 0 for all.
	Nodes *int32
	// Tolerate holds the keys of taints.
	Tolerate []string

	Stop, Wait bool
	Timeout    time.Duration
}

// Run changes the JobCache, and waits if asked to.
func Run(ctx context.Context, s *session.Session, o Options) error {
	jc, err := s.JobCache(ctx, o.Name)
	if err != nil {
		return err
	}
	before := jc.DeepCopy()
	if jc.Spec.Prefetch, err = o.apply(jc.Spec.Prefetch); err != nil {
		return err
	}
	if err := s.Client.Patch(ctx, jc, client.MergeFrom(before)); err != nil {
		return err
	}
	if o.Wait {
		return o.wait(ctx, s)
	}
	jc.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("JobCache"))
	jc.ManagedFields = nil
	return s.Print(jc, func(out io.Writer) {
		if o.Stop {
			fmt.Fprintf(out, "JobCache %s is no longer prefetched. Its entries expire like any others.\n", o.Name)
		} else {
			fmt.Fprintf(out, "JobCache %s is being prefetched. "+
				"Follow it with `kubectl jobcache status %[1]s --watch`.\n", o.Name)
		}
	})
}

func (o Options) apply(spec *v1alpha1.Prefetch) (_ *v1alpha1.Prefetch, err error) {
	if o.Stop {
		return nil, nil
	}
	spec = cmp.Or(spec, &v1alpha1.Prefetch{})
	if o.Selector != nil {
		if spec.NodeSelector, err = metav1.ParseToLabelSelector(*o.Selector); err != nil {
			return nil, fmt.Errorf("--selector: %w; write it like pool=gpu or 'zone notin (a,b)'", err)
		}
	}
	if o.Nodes != nil {
		spec.NodeCount = o.Nodes
		if *o.Nodes == 0 {
			spec.NodeCount = nil
		}
	}
	if o.Tolerate != nil {
		spec.Tolerations = nil
	}
	for _, key := range o.Tolerate {
		if strings.ContainsAny(key, "=:") {
			return nil, fmt.Errorf("--tolerate %s: give only the taint's key", key)
		}
		spec.Tolerations = append(spec.Tolerations, corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists})
	}
	return spec, nil
}

// needsUser reports whether a condition's reason means that waiting will not help.
func needsUser(reason string) bool {
	return fault.Reason(reason).Is(fault.NeedsUser) || reason == v1alpha1.ReasonUnversioned
}

func (o Options) wait(ctx context.Context, s *session.Session) error {
	began := s.Clock.Now()
	return status.Watch(ctx, s, o.Name, func(r *status.Report) (bool, error) {
		prefetched := cmp.Or(r.Condition(v1alpha1.ConditionPrefetched),
			&metav1.Condition{Reason: "Unchecked", Message: "the controller has not seen it yet"})
		if prefetched.Status == metav1.ConditionTrue {
			return true, nil
		}
		for _, condition := range []*metav1.Condition{r.Condition(v1alpha1.ConditionReady), prefetched} {
			if condition != nil && needsUser(condition.Reason) {
				return false, errors.New(condition.Reason + ": " + condition.Message)
			}
		}
		if o.Timeout > 0 && s.Clock.Since(began) >= o.Timeout {
			return false, fmt.Errorf("not prefetched after %s, though the cluster keeps trying: %s: %s",
				o.Timeout, prefetched.Reason, prefetched.Message)
		}
		return false, nil
	})
}
