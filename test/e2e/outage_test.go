//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestOutageOfControllersAndAPIServer(t *testing.T) {
	w := newWorld(t)
	uri := w.origin.Put("table", []byte("one"))
	jc := w.jobCache("table", files(uri))
	const one = "/jobcache/table\none"
	reader := w.start("reader", "table", inJob("old"), sandbox.At("n1"))
	w.edit(jc, func() { jc.Spec = files(w.origin.Put("other", []byte("two"))) })

	step(t, "both controllers are killed, and a new leader keeps the job's pin", func() {
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: sandbox.Release, Name: "jobcache-controller"}}
		w.WaitFor(t, lease, "to be read", func() error { return nil })
		leader := *lease.Spec.HolderIdentity
		for _, pod := range w.Controllers(t) {
			w.Kill(t, pod.Spec.NodeName, w.ContainerPID(t, pod.Spec.NodeName, pod.Namespace, pod.Name, "controller"))
		}
		assert.Equal(t, one, w.Exec(t, reader, readTable))
		assert.Equal(t, "unlabelled\n", w.RunPod(t, sandbox.Pod(w.ns, "unlabelled", "echo unlabelled")))
		w.WaitFor(t, lease, "to change hands", func() error {
			if *lease.Spec.HolderIdentity == leader {
				return fmt.Errorf("%s holds it", leader)
			}
			return nil
		})
		w.WaitReady(t)
		assert.Equal(t, one, w.run("later", "table", readTable, inJob("old"), sandbox.At("n2")))
	})

	step(t, "the API server and then the agent die", func() {
		agent := w.Agent(t, "n1")
		readerPID := strconv.Itoa(w.ContainerPID(t, "n1", w.ns, reader.Name, sandbox.Container))
		ender := w.start("ender", "table", sandbox.At("n1"))
		enderPID := strconv.Itoa(w.ContainerPID(t, "n1", w.ns, ender.Name, sandbox.Container))
		w.StopAPIServer(t)
		w.OnNode(t, "n1", `kill "$1"`, enderPID)
		w.waitOnNode("n1", "a finished pod to be unmounted", `! grep "$1/volumes/kubernetes.io~csi" /proc/self/mountinfo`, string(ender.UID))
		w.Kill(t, "n1", w.ContainerPID(t, "n1", agent.Namespace, agent.Name, "agent"))
		assert.Equal(t, "one", w.OnNode(t, "n1", `cat "/proc/$1/root/jobcache/table"`, readerPID))
		w.StartAPIServer(t)

		w.WaitReady(t)
		w.waitAdmitting("table")
		assert.Equal(t, "two", strings.Fields(w.run("new", "table", readTable, sandbox.At("n1")))[1])
		w.waitRefs("n1", uri, 1)
		w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)
	})
}
