package inject

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// pathList is an annotation that lists paths in all of a pod's volumes. Variables refer to
// these annotations because a pod's env can never change, and a waiting pod's items can.
type pathList struct {
	annotation, separator string
	names                 func(*layout) []string
}

var (
	fileList    = pathList{v1alpha1.AnnotationFiles, ",", func(l *layout) []string { return l.files }}
	archiveList = pathList{v1alpha1.AnnotationArchives, ",", func(l *layout) []string { return l.archives }}
	classpath   = pathList{v1alpha1.AnnotationClasspath, ":", func(l *layout) []string { return l.classpath }}
	linkList    = pathList{v1alpha1.AnnotationLinks, ",", (*layout).links}
	mountList   = pathList{v1alpha1.AnnotationMounts, ",", func(l *layout) []string { return l.mounts }}
	hubList     = pathList{v1alpha1.AnnotationHubCache, ",", (*layout).hubCaches}
)

func (p pathList) write(pod *corev1.Pod, layouts []layout) {
	var paths []string
	for _, l := range layouts {
		paths = append(paths, l.paths(p.names(&l))...)
	}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, p.annotation, strings.Join(paths, p.separator))
}

// read returns the names that the pod lists in the volume at mountPath.
func (p pathList) read(pod *corev1.Pod, mountPath string) (names []string) {
	for path := range strings.SplitSeq(pod.Annotations[p.annotation], p.separator) {
		if name, ok := strings.CutPrefix(path, mountPath+"/"); ok {
			names = append(names, name)
		}
	}
	return names
}

func (p pathList) variable(name string) corev1.EnvVar {
	return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{
		FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: fmt.Sprintf("metadata.annotations['%s']", p.annotation)},
	}}
}

const (
	hubOffline   = "HF_HUB_OFFLINE"
	ourClasspath = "JOBCACHE_CLASSPATH"
	// declaredClasspath takes over a CLASSPATH that comes from a ConfigMap or a Secret.
	declaredClasspath = "JOBCACHE_DECLARED_CLASSPATH"
	classpathSuffix   = ":$(" + ourClasspath + ")"
)

func setEnvironment(pod *corev1.Pod, chosen []*corev1.Container, layouts []layout) {
	ours := []corev1.EnvVar{
		{Name: "JOBCACHE_DIR", Value: strings.ReplaceAll(layouts[0].mountPath, "$", "$$")},
		fileList.variable("JOBCACHE_FILES"), archiveList.variable("JOBCACHE_ARCHIVES"),
		// Hadoop Streaming's names, new and old.
		fileList.variable("mapreduce_job_cache_local_files"), archiveList.variable("mapreduce_job_cache_local_archives"),
		fileList.variable("mapred_cache_localFiles"), archiveList.variable("mapred_cache_localArchives"),
	}
	// A copy of another pod has that one's variables and annotations.
	java := metav1.HasAnnotation(pod.ObjectMeta, classpath.annotation) || slices.ContainsFunc(layouts, func(l layout) bool { return l.needsClasspath })
	delete(pod.Annotations, v1alpha1.AnnotationEnvironmentChanged)
	for _, list := range []pathList{linkList, mountList, hubList} {
		delete(pod.Annotations, list.annotation)
		if slices.ContainsFunc(layouts, func(l layout) bool { return len(list.names(&l)) > 0 }) {
			list.write(pod, layouts)
		}
	}

	fileList.write(pod, layouts)
	archiveList.write(pod, layouts)
	hubCache, hub := pod.Annotations[hubList.annotation]
	if hub {
		ours = append(ours, corev1.EnvVar{Name: "HF_HUB_CACHE", Value: strings.ReplaceAll(hubCache, "$", "$$")})
	}
	if java {
		classpath.write(pod, layouts)
		ours = append(ours, classpath.variable(ourClasspath))
	}
	for _, container := range chosen {
		// Ours go first, so that the container's own can refer to them, and in place of any of the same name.
		theirs := slices.DeleteFunc(container.Env, func(variable corev1.EnvVar) bool {
			return slices.ContainsFunc(ours, func(our corev1.EnvVar) bool { return our.Name == variable.Name })
		})
		if java {
			theirs = extendClasspath(theirs)
		}
		if hub && !slices.ContainsFunc(theirs, func(variable corev1.EnvVar) bool { return variable.Name == hubOffline }) {
			theirs = append(theirs, corev1.EnvVar{Name: hubOffline, Value: "1"})
		}
		container.Env = slices.Concat(ours, theirs)
	}
}

// extendClasspath leaves a declared CLASSPATH in its place, since it may refer to the variables before it.
func extendClasspath(env []corev1.EnvVar) []corev1.EnvVar {
	extended := func(value string) corev1.EnvVar {
		return corev1.EnvVar{Name: "CLASSPATH", Value: cmp.Or(strings.TrimSuffix(value, classpathSuffix), ".") + classpathSuffix}
	}
	for i, variable := range slices.Backward(env) {
		switch {
		case variable.Name != "CLASSPATH":
		case variable.ValueFrom != nil:
			env[i].Name = declaredClasspath
			return slices.Insert(env, i+1, extended("$("+declaredClasspath+")"))
		default:
			env[i] = extended(variable.Value)
			return env
		}
	}
	return slices.Insert(env, 0, extended(""))
}
