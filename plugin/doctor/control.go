package doctor

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/text"
	"github.com/jobcache/jobcache/plugin/agents"
	"github.com/jobcache/jobcache/plugin/session"
)

const install = "install or repair the chart: " +
	"helm upgrade --install jobcache CHART --namespace jobcache --create-namespace"

func olderThan(found string, major, minor uint) bool {
	parsed, err := version.ParseGeneric(found)
	return err == nil && parsed.LessThan(version.MajorMinor(major, minor))
}

func (d *doctor) kubernetes(context.Context) (string, error) {
	server, err := discovery.NewDiscoveryClientForConfig(d.Config)
	if err != nil {
		return "", err
	}
	info, err := server.ServerVersion()
	if err != nil {
		return "", err
	}
	if olderThan(info.GitVersion, 1, 31) {
		d.note(Failed, "it is "+info.GitVersion, "upgrade the cluster to 1.31 or later")
	}
	return info.GitVersion, nil
}

func (d *doctor) api(context.Context) (string, error) {
	for _, kind := range []string{"JobCache", "SharedJobCache", "CacheEntry", "NodeCache"} {
		gvk := v1alpha1.GroupVersion.WithKind(kind)
		if _, err := d.Client.RESTMapper().RESTMapping(gvk.GroupKind(), gvk.Version); meta.IsNoMatchError(err) {
			d.note(Failed, "the cluster has no "+kind+" API", install)
		} else if err != nil {
			return "", err
		}
	}
	return v1alpha1.GroupVersion.String() + " is served", nil
}

func (d *doctor) driver(ctx context.Context) (string, error) {
	err := d.Client.Get(ctx, client.ObjectKey{Name: v1alpha1.DriverName}, &storagev1.CSIDriver{})
	if apierrors.IsNotFound(err) {
		d.note(Failed, "there is no CSIDriver "+v1alpha1.DriverName, install)
	}
	return v1alpha1.DriverName + " is declared", client.IgnoreNotFound(err)
}

func (d *doctor) controller(ctx context.Context) (string, error) {
	pods, err := agents.Pods(ctx, d.Client, "controller")
	if err != nil {
		return "", err
	}
	if len(pods) == 0 {
		d.note(Failed, "it has no pod", install+"; if it is installed, the Deployment's events say why")
	}
	verdict := Failed
	if slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return agents.Ready(&pod) }) {
		verdict = Warning
	}
	d.noteUnready(verdict, pods)
	return session.Count(len(pods), "replica is", "replicas are") + " ready", nil
}

// noteUnready groups pods by what is wrong with them.
func (d *doctor) noteUnready(verdict Verdict, pods []corev1.Pod) {
	type problem struct{ symptom, fix string }
	var order []problem
	names := map[problem][]string{}
	for _, pod := range pods {
		if agents.Ready(&pod) || pod.DeletionTimestamp != nil {
			continue
		}
		a := problem{"not ready", "read `kubectl describe pod` and `kubectl logs` for it, in namespace " + pod.Namespace}
		for _, container := range pod.Status.ContainerStatuses {
			if waiting := container.State.Waiting; waiting != nil && strings.Contains(waiting.Reason, "Image") {
				a = problem{"cannot pull " + container.Image,
					"push the image, and set the chart's image.repository, image.tag and imagePullSecrets"}
			} else if last := container.LastTerminationState.Terminated; last != nil {
				lines := strings.Split(strings.TrimSpace(last.Reason+"\n"+last.Message), "\n")
				a.symptom = fmt.Sprintf("keeps ending with %q", text.Clip(lines[len(lines)-1], 512))
			}
		}
		if names[a] == nil {
			order = append(order, a)
		}
		names[a] = append(names[a], strings.TrimSuffix(pod.Name+" on "+pod.Spec.NodeName, " on "))
	}
	for _, a := range order {
		d.noteAll(verdict, a.symptom, names[a], a.fix)
	}
}

// webhook checks that the API server calls the webhook. It makes a dry run of a pod with an empty label, which the
// webhook must refuse.
func (d *doctor) webhook(ctx context.Context) (string, error) {
	name := "jobcache-doctor-" + strings.ToLower(rand.Text())
	err := d.Client.Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Namespace, Name: name, Labels: map[string]string{v1alpha1.LabelUse: ""}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "probe", Image: "none"}}},
	}, client.DryRunAll)
	switch {
	case err == nil:
		d.note(Failed, "a labelled pod would start without its items", install)
	case strings.Contains(err.Error(), `"inject.jobcache.dev" denied the request`):
	case strings.Contains(err.Error(), "'jobcache-pods'"):
		d.note(Failed, "it is not called, so labelled pods are refused", install)
	case strings.Contains(err.Error(), `failed calling webhook "inject.jobcache.dev"`):
		d.note(Failed, err.Error(),
			"get a controller ready, and let the control plane reach its pods' port https, 9443 by default, through any firewall; "+
				"if it cannot reach pod addresses at all, set the chart's controller.hostNetwork")
	default:
		d.note(Skipped, "a trial pod did not get as far: "+err.Error(), "")
	}
	return "the API server reaches it", nil
}

func (d *doctor) jobCaches(ctx context.Context) (string, error) {
	var list v1alpha1.JobCacheList
	if err := d.Client.List(ctx, &list, client.InNamespace(d.Namespace)); err != nil {
		return "", err
	}
	var unready []string
	for _, jc := range list.Items {
		if ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady); ready == nil {
			unready = append(unready, jc.Name+" (not checked yet)")
		} else if ready.Status != metav1.ConditionTrue {
			unready = append(unready, fmt.Sprintf("%s (%s)", jc.Name, ready.Reason))
		}
	}
	d.noteAll(Warning, "not ready", unready, "`kubectl jobcache status NAME` names the item and the remedy")
	return fmt.Sprintf("%d in namespace %s, and none at fault", len(list.Items), d.Namespace), nil
}
