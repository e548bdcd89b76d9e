//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestHadoopsHabits(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	archive, _ := packedTree(t, 3)
	task := withArchives(files(w.origin.Put("mapper.py", []byte("#!/bin/sh\necho mapped\n"))), w.origin.Put("env.tgz", archive)+"#my%20env")
	task.WorkingDirLinks = true
	w.jobCache("task", task)
	libs := oneFile(v1alpha1.Item{URI: w.origin.Put("lib.jar", []byte("classes\n")), Classpath: true})
	libs.MountPath = "/libs"
	w.jobCache("libs", libs)

	const script = `./mapper.py; cat /libs/lib.jar
		test -n "$(ls 'my env')"; diff -r 'my env' '/jobcache/my env'
		echo written >output; cat output
		touch 'my env/new' 2>/dev/null || echo read-only
		echo "$CLASSPATH"; echo "$mapreduce_job_cache_local_files"; echo "$mapred_cache_localArchives"`
	assert.Equal(t, "mapped\nclasses\nwritten\nread-only\n/app.jar:/libs/lib.jar\n/jobcache/mapper.py,/libs/lib.jar\n/jobcache/my env\n",
		w.run("task", "task", script, sandbox.Restricted(1234), sandbox.Env("CLASSPATH", "/app.jar"),
			sandbox.Annotation(v1alpha1.AnnotationAlsoUse, "libs"), sandbox.Annotation(v1alpha1.AnnotationContainers, sandbox.Container),
			sandbox.Volume("work", "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}),
			func(pod *corev1.PodTemplateSpec) {
				other := *pod.Spec.Containers[0].DeepCopy()
				other.Name, other.Command = "other", []string{"sh", "-ec", `test ! -e /jobcache; test -z "$JOBCACHE_DIR"`}
				pod.Spec.InitContainers, pod.Spec.Containers[0].WorkingDir = []corev1.Container{other}, "/work"
			}))
}
