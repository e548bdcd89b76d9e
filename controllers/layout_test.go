package controllers_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

var reference = regexp.MustCompile(`\$\((\w+)\)`)

// environment is what kubelet would give a container. A variable from a ConfigMap has the key as its value.
func environment(pod *corev1.Pod, container int) map[string]string {
	env := map[string]string{}
	for _, v := range pod.Spec.Containers[container].Env {
		switch {
		case v.ValueFrom == nil:
			env[v.Name] = reference.ReplaceAllStringFunc(v.Value, func(found string) string { return env[strings.Trim(found, "$()")] })
		case v.ValueFrom.ConfigMapKeyRef != nil:
			env[v.Name] = v.ValueFrom.ConfigMapKeyRef.Key
		default:
			env[v.Name] = variable(pod, pod.Spec.Containers[container], v.Name)
		}
	}
	return env
}

// mounts gives, by path, the JobCache and the item that a container sees there.
func mounts(pod *corev1.Pod, container int) map[string]string {
	seen := map[string]string{}
	for _, mount := range pod.Spec.Containers[container].VolumeMounts {
		for _, volume := range pod.Spec.Volumes {
			if volume.Name == mount.Name && volume.CSI != nil && mount.ReadOnly {
				seen[mount.MountPath] = volume.CSI.VolumeAttributes[v1alpha1.AttributeJobCache] + "/" + mount.SubPath
			}
		}
	}
	return seen
}

func annotated(key, value string) podOption {
	return func(pod *corev1.Pod) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

func workingIn(dir string) podOption {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].WorkingDir = dir }
}

func withContainer(name string, env ...corev1.EnvVar) podOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Image: name, Env: env})
	}
}

func linked(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.WorkingDirLinks = true
	return spec
}

func mountedAt(mountPath string, spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.MountPath = mountPath
	return spec
}

func onClasspath(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	for i := range spec.Files {
		spec.Files[i].Classpath = true
	}
	return spec
}

// copyOf admits a pod a second time, as `kubectl debug --copy-to` does.
func (tn *tenant) copyOf(pod *corev1.Pod, options ...podOption) *corev1.Pod {
	tn.Helper()
	pod = pod.DeepCopy()
	copied := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "copy-", Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec}
	for _, option := range options {
		option(copied)
	}
	tn.create(copied)
	return copied
}

func TestHadoopsVariablesAndTheClassPath(t *testing.T) {
	tn := newTenant(t)
	spec := files(tn.origin.URL("lookup"), tn.origin.URL("b.jar"))
	spec.Files[1].Classpath = true
	spec.Archives = []v1alpha1.Archive{{Item: v1alpha1.Item{URI: tn.origin.URL("a.zip"), Classpath: true}}}
	tn.jobCache("java", spec)
	pod := tn.pod("pod", using("java"),
		withContainer("declared", corev1.EnvVar{Name: "APP", Value: "/app"}, corev1.EnvVar{Name: "CLASSPATH", Value: "$(APP)/*"}),
		withContainer("referred", corev1.EnvVar{Name: "CLASSPATH", ValueFrom: &corev1.EnvVarSource{ConfigMapKeyRef: &corev1.ConfigMapKeySelector{
			LocalObjectReference: corev1.LocalObjectReference{Name: "settings"}, Key: "theirs",
		}}}))

	const fileList, archiveList, classpath = "/jobcache/lookup,/jobcache/b.jar", "/jobcache/a.zip", "/jobcache/b.jar:/jobcache/a.zip"
	assert.Equal(t, map[string]string{
		"JOBCACHE_DIR": "/jobcache", "JOBCACHE_CLASSPATH": classpath, "CLASSPATH": ".:" + classpath,
		"JOBCACHE_FILES": fileList, "mapred_cache_localFiles": fileList, "mapreduce_job_cache_local_files": fileList,
		"JOBCACHE_ARCHIVES": archiveList, "mapred_cache_localArchives": archiveList, "mapreduce_job_cache_local_archives": archiveList,
	}, environment(pod, 0))
	assert.Equal(t, "/app/*:"+classpath, environment(pod, 1)["CLASSPATH"])
	assert.Equal(t, "theirs:"+classpath, environment(pod, 2)["CLASSPATH"])
	assert.Equal(t, pod.Spec, tn.copyOf(pod).Spec, "a second pass adds nothing")

	tn.jobCache("plain", files(tn.origin.URL("b.jar")))
	assert.NotContains(t, environment(tn.pod("plain", using("plain")), 0), "CLASSPATH", "it would hide the image's")

	colon := tn.jobCache("colon", onClasspath(files(tn.origin.URL("b.jar")+"#a:b")))
	assert.Contains(t, tn.awaitReady(colon, string(fault.InvalidSpec)).Message, "cannot be on a class path")
}

func TestADirectoryOnTheClassPath(t *testing.T) {
	t.Parallel()
	for want, paths := range map[string][]string{
		"/jobcache/dir/*":               {"a.jar", "B.JAR"},
		"/jobcache/dir":                 {"log4j.properties", "deeper/c.jar"},
		"/jobcache/dir:/jobcache/dir/*": {"a.jar", "Main.class"},
	} {
		t.Run(paths[1], func(t *testing.T) {
			tn := newTenant(t)
			_, spec := tn.bucket(paths...)
			tn.resolved("java", onClasspath(spec))
			pod, assignment := tn.agent().start("pod", using("java"))
			assert.Equal(t, want, environment(pod, 0)["JOBCACHE_CLASSPATH"])
			assert.Zero(t, assignment.Delay, "admission got it right")
		})
	}
}

func TestWorkingDirLinks(t *testing.T) {
	tn := newTenant(t)
	spec := linked(files(tn.origin.URL("mapper.py")))
	spec.Archives = []v1alpha1.Archive{{Item: v1alpha1.Item{URI: tn.origin.URL("env.tgz") + "#my env"}}}
	tn.jobCache("wc", spec)
	pod := tn.pod("pod", using("wc"), workingIn("/work/"), withContainer("sidecar"))
	assert.Equal(t, map[string]string{"/jobcache": "wc/", "/work/mapper.py": "wc/mapper.py", "/work/my env": "wc/my env"}, mounts(pod, 0))
	assert.Equal(t, map[string]string{"/jobcache": "wc/"}, mounts(pod, 1))
	assert.Equal(t, pod.Spec, tn.copyOf(pod).Spec, "a second pass adds nothing")
	assert.Equal(t, map[string]string{"/jobcache": "wc/"}, mounts(tn.pod("in-the-volume", using("wc"), workingIn("/jobcache")), 0))

	assert.ErrorContains(t, tn.try(newPod("refused", using("wc"))), `set workingDir on container "task"`)
	assert.ErrorContains(t, tn.try(newPod("refused", using("wc"), workingIn("/jobcache/my env"))), "read-only mount /jobcache")
	assert.ErrorContains(t, tn.try(newPod("refused", using("wc"), workingIn("/work"), func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{{Name: "scratch"}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "scratch", MountPath: "/work/my env/tmp"}}
	})), `item "my env" would go in /work/my env`)
	tn.jobCache("invalid", linked(files("no-scheme")))
	assert.ErrorContains(t, tn.try(newPod("refused", using("invalid"), workingIn("/work"))), "files[0]: the URI has no scheme")
}

func TestOnlyTheChosenContainersGetTheItems(t *testing.T) {
	tn := newTenant(t)
	tn.jobCache("data", files(tn.serve("a", "one")))
	pod, assignment := tn.agent().start("pod", using("data"), withContainer("b"), withContainer("c"), annotated(v1alpha1.AnnotationContainers, " b, c,"))
	assert.Zero(t, assignment.Delay)
	assert.Equal(t, newPod("").Spec.Containers[0].Env, pod.Spec.Containers[0].Env)
	assert.Empty(t, mounts(pod, 0))
	for _, chosen := range []int{1, 2} {
		assert.Equal(t, map[string]string{"/jobcache": "data/"}, mounts(pod, chosen))
		assert.Equal(t, "/jobcache/a", environment(pod, chosen)["JOBCACHE_FILES"])
	}
	assert.ErrorContains(t, tn.try(newPod("typo", using("data"), annotated(v1alpha1.AnnotationContainers, "tsak"))), `no container "tsak"; list some of: task`)
}

func TestAPodAlsoUsesOtherJobCaches(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	also := func(names string) podOption { return annotated(v1alpha1.AnnotationAlsoUse, names) }
	tn.jobCache("data", files(tn.serve("a", "one")))
	libs := tn.jobCache("libs", mountedAt("/libs", onClasspath(files(tn.serve("b.jar", "two")))))
	tn.jobCache("tools", mountedAt("/libs2", linked(files(tn.serve("c", "three")))))
	pod := tn.pod("pod", using("data"), also("libs, data,tools,libs"), workingIn("/work"), on(a))
	assert.Equal(t, map[string]string{"/jobcache": "data/", "/libs": "libs/", "/libs2": "tools/", "/work/c": "tools/c"}, mounts(pod, 0))
	assert.Subset(t, environment(pod, 0), map[string]string{"JOBCACHE_DIR": "/jobcache", "JOBCACHE_FILES": "/jobcache/a,/libs/b.jar,/libs2/c", "CLASSPATH": ".:/libs/b.jar"})
	assert.Equal(t, map[string]string{"/jobcache": "data/"}, mounts(tn.copyOf(pod, also("")), 0))

	tn.edit(libs, func() { libs.Spec.Files[0].Name = "renamed.jar" })
	for _, name := range []string{"libs", "data", "tools"} {
		claim, assignment := claimOf(pod), brokerapi.Assignment{}
		claim.JobCache = name
		require.NoError(t, a.call(brokerapi.PathAssign, brokerapi.AssignmentRequest{Claim: claim}, &assignment))
		assert.Positive(t, assignment.Delay)
	}
	tn.reload(pod)
	assert.Subset(t, environment(pod, 0), map[string]string{"JOBCACHE_FILES": "/jobcache/a,/libs/renamed.jar,/libs2/c", "CLASSPATH": ".:/libs/renamed.jar"})

	tn.jobCache("same", files(tn.origin.URL("a")))
	tn.jobCache("below", mountedAt("/jobcache/a/b", files(tn.origin.URL("a"))))
	var many string
	for i := range 16 {
		many += fmt.Sprintf("n%d,", i)
	}
	for names, refusal := range map[string]string{
		"same": "another mountPath", "below": "another mountPath", "other/libs/more": "cannot be a JobCache's name", many: "at most 16",
		"missing": `annotation jobcache.dev/also-use: there is no JobCache "missing"`,
	} {
		err := tn.try(newPod("refused", using("data"), also(names), ownedBy("ReplicaSet", "retries")))
		assert.ErrorContains(t, err, refusal)
		assert.ErrorContains(t, err, `JobCache "data"`)
	}
}

func TestAPinnedJobKeepsItsLayout(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.jobCache("wc", linked(onClasspath(files(tn.serve("a.jar", "one")))))
	first, _ := a.start("first", using("wc"), inJob("j"), workingIn("/work"))
	tn.edit(jc, func() { jc.Spec = mountedAt("/other", files(tn.serve("b", "two"))) })

	later, assignment := a.start("later", using("wc"), inJob("j"), workingIn("/work"))
	assert.Zero(t, assignment.Delay)
	assert.Equal(t, map[string]string{"/jobcache": "wc/", "/work/a.jar": "wc/a.jar"}, mounts(later, 0))
	assert.Equal(t, environment(first, 0), environment(later, 0))

	fresh, _ := a.start("fresh", using("wc"), workingIn("/work"))
	assert.Equal(t, map[string]string{"/other": "wc/"}, mounts(fresh, 0))
	assert.NotContains(t, environment(fresh, 0), "CLASSPATH")
}

func TestAPodThatAnEditHasOutgrownIsEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		edit  func(*v1alpha1.JobCacheSpec)
		ended bool
	}{
		"renamed":    {func(spec *v1alpha1.JobCacheSpec) { spec.Files[0].Name = "c" }, true},
		"removed":    {func(spec *v1alpha1.JobCacheSpec) { spec.Files = spec.Files[:1] }, true},
		"class path": {func(spec *v1alpha1.JobCacheSpec) { spec.Files[0].Classpath = true }, true},
		"added": {func(spec *v1alpha1.JobCacheSpec) {
			spec.Files = append(spec.Files, files(spec.Files[0].URI+"#c").Files...)
		}, true},
		"other bytes": {func(spec *v1alpha1.JobCacheSpec) { spec.Files[0].URI = spec.Files[1].URI + "#a" }, false},
		"unlinked":    {func(spec *v1alpha1.JobCacheSpec) { spec.WorkingDirLinks = false }, false},
	} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			a := tn.agent()
			jc := tn.jobCache("wc", linked(files(tn.serve("a", "one"), tn.serve("b", "two"))))
			member := []podOption{using("wc"), workingIn("/work"), ownedBy("Job", "j"), on(a)}
			pod := tn.pod("pod", member...)
			tn.edit(jc, func() { c.edit(&jc.Spec) })
			_, err := a.tryAssign(pod, nil)
			tn.reload(pod)
			if c.ended {
				assert.Equal(t, inject.LayoutChanged, fault.ReasonOf(err))
				assert.Equal(t, new(int64(1)), pod.Spec.ActiveDeadlineSeconds)
			} else {
				assert.NoError(t, err)
				assert.Nil(t, pod.Spec.ActiveDeadlineSeconds)
			}
			assert.Zero(t, a.assign(tn.pod("replacement", member...)).Delay)
		})
	}
}
