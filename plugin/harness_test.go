package plugin_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/rest"
	testingclock "k8s.io/utils/clock/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/plugin"
	"github.com/jobcache/jobcache/test/envtest"
)

const (
	mib      = 1 << 20
	patience = time.Minute
	tick     = 10 * time.Millisecond
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	envtest.Main(m)
}

// user runs the plugin in its own namespace. The test acts as the controller and the agents.
type user struct {
	*testing.T
	api        client.Client
	namespace  string
	kubeconfig string
	clock      *testingclock.FakeClock
	env        map[string]string
	// metrics holds what each node's agent serves.
	metrics map[string]string
}

func newUser(t *testing.T) *user {
	u := &user{
		T: t, api: envtest.Client(t, v1alpha1.AddToScheme), namespace: envtest.Namespace(t), kubeconfig: filepath.Join(t.TempDir(), "config"),
		clock: testingclock.NewFakeClock(time.Now().Truncate(time.Second)), env: map[string]string{}, metrics: map[string]string{},
	}
	require.NoError(t, os.WriteFile(u.kubeconfig, envtest.Environment(t).KubeConfig, 0o600))
	return u
}

// editor returns the flag that limits a command to the permissions of the namespace's editors.
func (u *user) editor() string {
	name := metav1.ObjectMeta{Namespace: u.namespace, Name: "editor"}
	u.create(&rbacv1.Role{ObjectMeta: name, Rules: []rbacv1.PolicyRule{{
		APIGroups: []string{"", "batch", v1alpha1.GroupVersion.Group}, Resources: []string{"pods", "events", "secrets", "jobs", "jobcaches"}, Verbs: []string{"*"},
	}}}, &rbacv1.RoleBinding{ObjectMeta: name, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name.Name}, Subjects: []rbacv1.Subject{{Kind: "User", Name: u.namespace}}})
	config := envtest.Config(u)
	config.Impersonate.UserName = u.namespace
	as, err := client.New(config, client.Options{})
	require.NoError(u, err)
	require.Eventually(u, func() bool { return as.List(u.Context(), &corev1.PodList{}, client.InNamespace(u.namespace)) == nil }, patience, tick)
	return "--as=" + u.namespace
}

type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

// String returns the output with a single space between columns.
func (o *output) String() string {
	var lines []string
	for line := range strings.Lines(o.raw()) {
		lines = append(lines, strings.Join(strings.Fields(line), " ")+"\n")
	}
	return strings.Join(lines, "")
}

func (o *output) raw() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// command is one run of the plugin.
type command struct {
	u           *user
	out, errOut output
	interrupt   func()
	wait        func() error
}

func (u *user) start(args ...string) *command {
	ctx, cancel := context.WithTimeout(u.Context(), 3*patience)
	c, done := &command{u: u, interrupt: cancel}, make(chan error, 1)
	c.wait = sync.OnceValue(func() error { return <-done })
	host := plugin.Host{
		Streams: genericiooptions.IOStreams{Out: &c.out, ErrOut: &c.errOut}, Clock: u.clock, Getenv: func(name string) string { return u.env[name] },
		Scrape: func(_ context.Context, _ *rest.Config, pod *corev1.Pod) ([]byte, error) {
			if text, ok := u.metrics[pod.Spec.NodeName]; ok {
				return []byte(text), nil
			}
			return nil, errors.New("no answer")
		},
	}
	program := "kubectl-jobcache"
	if strings.HasPrefix(args[0], "kubectl_") {
		program, args = args[0], args[1:]
	}
	go func() {
		defer cancel()
		done <- plugin.Run(ctx, host, slices.Concat([]string{program, args[0], "--kubeconfig", u.kubeconfig, "-n", u.namespace}, args[1:]))
	}()
	return c
}

// paused waits until the command is waiting on the clock.
func (c *command) paused() {
	c.u.Helper()
	require.Eventually(c.u, c.u.clock.HasWaiters, patience, tick, "it has printed: %s", &c.out)
}

// shows advances the clock a second at a time, until the command has printed text.
func (c *command) shows(text string) {
	c.u.Helper()
	for deadline := time.Now().Add(patience); ; c.u.clock.Step(time.Second) {
		if c.paused(); strings.Contains(c.out.String(), text) {
			return
		}
		require.True(c.u, time.Now().Before(deadline), "%q is not in: %s", text, &c.out)
	}
}

func (u *user) run(args ...string) *command {
	u.Helper()
	c := u.start(args...)
	require.NoError(u, c.wait())
	return c
}

func (u *user) text(args ...string) string { u.Helper(); return u.run(args...).out.String() }

func (u *user) fails(args ...string) error { return u.start(args...).wait() }

func decoded[T any](u *user, args ...string) (value T) {
	u.Helper()
	require.NoError(u, json.Unmarshal([]byte(u.run(append(args, "-o", "json")...).out.raw()), &value))
	return value
}

// create also removes the objects when the test ends, as some commands look at the whole cluster.
func (u *user) create(objects ...client.Object) {
	u.Helper()
	for _, object := range objects {
		require.NoError(u, u.api.Create(u.Context(), object))
		u.Cleanup(func() { _ = u.api.Delete(context.Background(), object, client.GracePeriodSeconds(0)) })
	}
}

func (u *user) setStatus(object client.Object, change func()) {
	u.Helper()
	u.reload(object)
	change()
	require.NoError(u, u.api.Status().Update(u.Context(), object))
}

func (u *user) reload(object client.Object) {
	u.Helper()
	require.NoError(u, u.api.Get(u.Context(), client.ObjectKeyFromObject(object), object))
}

func (u *user) named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: u.namespace, Name: name}
}

func (u *user) condition(kind, reason, message string, holds bool, generation int64) metav1.Condition {
	status := map[bool]metav1.ConditionStatus{true: metav1.ConditionTrue, false: metav1.ConditionFalse}[holds]
	return metav1.Condition{Type: kind, Status: status, Reason: reason, Message: message, ObservedGeneration: generation, LastTransitionTime: metav1.NewTime(u.clock.Now())}
}

func uriOf(item string) string { return "https://origin.invalid/" + item }

func keyOf(item string) string { return string(content.KeyOf(item)) }

// resolved makes a JobCache whose items have 100 MiB each.
func (u *user) resolved(name string, items ...string) *v1alpha1.JobCache {
	jc := &v1alpha1.JobCache{ObjectMeta: u.named(name)}
	status := v1alpha1.JobCacheStatus{Revision: "r2", Conditions: []metav1.Condition{u.condition(v1alpha1.ConditionReady, v1alpha1.ReasonResolved, "", true, 1)}}
	for _, item := range items {
		jc.Spec.Files = append(jc.Spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: uriOf(item)}})
		status.Items = append(status.Items, v1alpha1.ItemStatus{Name: item, Version: "v", SizeBytes: new(int64(100 * mib)), Visibility: v1alpha1.Public, Keys: []string{keyOf(item)}})
	}
	u.create(jc)
	u.setStatus(jc, func() { jc.Status = status })
	return jc
}

// entry reports an item on a node, with reason as its state.
func (u *user) entry(node, item, reason string, changes ...func(*v1alpha1.CacheEntry)) *v1alpha1.CacheEntry {
	entry := &v1alpha1.CacheEntry{
		Spec: v1alpha1.CacheEntrySpec{NodeName: node, Key: keyOf(item), URI: uriOf(item), Type: "File", Visibility: v1alpha1.Public},
		Status: v1alpha1.CacheEntryStatus{
			Disk: "/a", DiskBytes: 100 * mib, Conditions: []metav1.Condition{u.condition(v1alpha1.ConditionReady, reason, "", reason == v1alpha1.ReasonCached, 0)},
		},
	}
	for _, change := range changes {
		change(entry)
	}
	status := entry.Status
	entry.Name = v1alpha1.CacheEntryName(node, entry.Spec.Key)
	u.create(entry)
	u.setStatus(entry, func() { entry.Status = status })
	return entry
}
