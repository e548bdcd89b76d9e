package sandbox

import (
	"maps"
	"os"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// Image is on every node. Its programs cannot look up host names: give them addresses.
	Image = "busybox:local"
	// Container is the name of a built pod's one container.
	Container = "main"
	// Idle is a script, or the end of one, that runs until its pod is deleted and then ends at once.
	Idle = "trap 'exit 0' TERM; sleep 2147483647 & wait"
)

// Option changes the pod that Pod or Job builds.
type Option func(*corev1.PodTemplateSpec)

// Pod builds a pod that runs a script once under `sh -e`.
func Pod(namespace, name, script string, options ...Option) *corev1.Pod {
	template := podTemplate(script, options)
	template.Namespace, template.Name = namespace, name
	return &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
}

// Job builds an Indexed Job whose pods all run a script at once, under `sh -e`, with no retry.
func Job(namespace, name string, pods int32, script string, options ...Option) *batchv1.Job {
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: batchv1.JobSpec{
			Completions:    new(pods),
			Parallelism:    new(pods),
			CompletionMode: new(batchv1.IndexedCompletion),
			BackoffLimit:   new(int32(0)),
			Template:       podTemplate(script, options),
		},
	}
}

// DaemonSet builds a DaemonSet whose pods run a script under `sh -e`.
func DaemonSet(namespace, name, script string, options ...Option) *appsv1.DaemonSet {
	template := podTemplate(script, append(options, Label("app", name)))
	template.Spec.RestartPolicy = corev1.RestartPolicyAlways
	return &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": name}}, Template: template,
		},
	}
}

func podTemplate(script string, options []Option) corev1.PodTemplateSpec {
	image, pull := Image, corev1.PullNever
	if OnOwnCluster() {
		image, pull = os.Getenv("JOBCACHE_OWN_CLUSTER_IMAGE"), corev1.PullIfNotPresent
	}
	template := corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		RestartPolicy: corev1.RestartPolicyNever,
		// With 0, the object would vanish before kubelet has unmounted its volumes.
		TerminationGracePeriodSeconds: new(int64(1)),
		AutomountServiceAccountToken:  new(false),
		Containers: []corev1.Container{{
			Name: Container, Image: image, ImagePullPolicy: pull, Command: []string{"sh", "-ec", script},
		}},
	}}
	for _, option := range options {
		option(&template)
	}
	return template
}

func merged(base, more map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, base)
	maps.Copy(all, more)
	return all
}

// Label sets a label on the pod.
func Label(key, value string) Option {
	return func(pod *corev1.PodTemplateSpec) { metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value) }
}

// Annotation sets an annotation on the pod.
func Annotation(key, value string) Option {
	return func(pod *corev1.PodTemplateSpec) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

// Use labels the pod to use a JobCache.
func Use(jobCache string) Option { return Label("jobcache.dev/use", jobCache) }

// At has the scheduler put the pod on a node.
func At(node string) Option {
	return func(pod *corev1.PodTemplateSpec) {
		if !OnOwnCluster() {
			pod.Spec.NodeSelector = merged(pod.Spec.NodeSelector, map[string]string{corev1.LabelHostname: node})
			return
		}
		// There the host name's label may differ from the node's name.
		named := corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{named}}},
			},
		}}
	}
}

// Spread shares a Job's pods evenly between the nodes.
func Spread() Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.Spec.TopologySpreadConstraints = append(pod.Spec.TopologySpreadConstraints, corev1.TopologySpreadConstraint{
			MaxSkew: 1, TopologyKey: corev1.LabelHostname, WhenUnsatisfiable: corev1.DoNotSchedule,
			LabelSelector: &metav1.LabelSelector{}, MatchLabelKeys: []string{batchv1.JobNameLabel},
		})
	}
}

// Env sets a variable in the container.
func Env(name, value string) Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, corev1.EnvVar{Name: name, Value: value})
	}
}

// Volume mounts a volume in the container.
func Volume(name, mountPath string, source corev1.VolumeSource) Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		container := &pod.Spec.Containers[0]
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: mountPath})
	}
}

// CSIVolume names a JobCache's volume directly, as a pod without the label does.
func CSIVolume(jobCache, mountPath string) Option {
	return Volume("cache", mountPath, corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: driverName, ReadOnly: new(true), VolumeAttributes: map[string]string{"jobCache": jobCache},
	}})
}

// Restricted runs the pod as a user other than root, and meets Pod Security's restricted level.
func Restricted(uid int64) Option {
	return func(pod *corev1.PodTemplateSpec) {
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{
			RunAsNonRoot: new(true), RunAsUser: new(uid), RunAsGroup: new(uid),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		}
		pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{
			AllowPrivilegeEscalation: new(false),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		}
	}
}
