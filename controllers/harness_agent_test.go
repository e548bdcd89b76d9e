package controllers_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

const agentAccount = "jobcache-agent"

// agent plays one node's agent, with a token that is bound to a pod on that node.
type agent struct {
	tn      *tenant
	node    *corev1.Node
	token   string
	replica string
	http    *http.Client
}

// agent makes a node, whose agent calls the first replica.
func (tn *tenant) agent() *agent {
	tn.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{GenerateName: tn.namespace + "-"}}
	require.NoError(tn, cluster.api.Create(tn.Context(), node))
	a := &agent{tn: tn, node: node, replica: cluster.replicas[0], http: trusting(cluster.caBundle)}
	tn.Cleanup(a.http.CloseIdleConnections)
	a.token = a.tokenOf(ownNamespace, agentAccount, brokerapi.Audience)
	return a
}

// agents makes two nodes, whose agents call a replica each.
func (tn *tenant) agents() (first, second *agent) {
	first, second = tn.agent(), tn.agent()
	second.replica = cluster.replicas[1]
	return first, second
}

// tokenOf returns the token of a new pod on the agent's node.
func (a *agent) tokenOf(namespace, account string, audiences ...string) string {
	pod := newPod("", on(a))
	pod.Namespace, pod.GenerateName, pod.Spec.ServiceAccountName = namespace, account+"-", account
	require.NoError(a.tn, cluster.api.Create(a.tn.Context(), pod))
	return token(a.tn.T, namespace, account, authenticationv1.TokenRequestSpec{
		Audiences: audiences, BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	})
}

func trusting(caBundle []byte) *http.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(caBundle)
	return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}}
}

// post makes one call. A refusal comes back as a fault.
func (a *agent) post(path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(a.tn.Context(), http.MethodPost, a.replica+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+a.token)
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		if raw, ok := out.(io.Writer); ok {
			_, err := io.Copy(raw, response.Body)
			return err
		}
		return json.NewDecoder(response.Body).Decode(out)
	}
	var refusal brokerapi.Error
	if err := json.NewDecoder(response.Body).Decode(&refusal); err != nil {
		return err
	}
	return fault.New(refusal.Reason, "%s: %s", response.Status, refusal.Message)
}

// call is post, repeated while the broker answers Pending.
func (a *agent) call(path string, in, out any) error {
	for deadline := time.Now().Add(patience); ; {
		if err := a.post(path, in, out); fault.ReasonOf(err) != brokerapi.Pending || time.Now().After(deadline) {
			return err
		}
	}
}

func claimOf(pod *corev1.Pod) brokerapi.Claim {
	return brokerapi.Claim{Namespace: pod.Namespace, JobCache: job.Caches(pod)[0], Pod: pod.Name, PodUID: string(pod.UID)}
}

func (a *agent) tryAssign(pod *corev1.Pod, failure *brokerapi.Failure) (assignment brokerapi.Assignment, err error) {
	err = a.call(brokerapi.PathAssign, brokerapi.AssignmentRequest{Claim: claimOf(pod), Failure: failure}, &assignment)
	return assignment, err
}

func (a *agent) assign(pod *corev1.Pod) brokerapi.Assignment {
	a.tn.Helper()
	assignment, err := a.tryAssign(pod, nil)
	require.NoError(a.tn, err)
	return assignment
}

// commitPin says that the node's copy of each item has digest.
func (a *agent) commitPin(pod *corev1.Pod, assignment brokerapi.Assignment, digest string) error {
	request := brokerapi.CommitPinRequest{Claim: claimOf(pod), Serial: assignment.Serial, Digests: map[content.Key]string{}}
	for _, item := range assignment.Revision.Items {
		request.Digests[item.Key] = digest
	}
	return a.call(brokerapi.PathCommitPin, request, &struct{}{})
}

func (a *agent) access(pod *corev1.Pod, key content.Key) (access brokerapi.Access, err error) {
	err = a.call(brokerapi.PathAccess, brokerapi.AccessRequest{Claim: claimOf(pod), Key: key}, &access)
	return access, err
}

// start creates a pod on the agent's node, and makes the calls that precede its mount.
func (a *agent) start(name string, options ...podOption) (*corev1.Pod, brokerapi.Assignment) {
	a.tn.Helper()
	pod := a.tn.pod(name, append(options, on(a))...)
	assignment := a.assign(pod)
	if assignment.MustCommit {
		require.NoError(a.tn, a.commitPin(pod, assignment, "digest"))
	}
	return pod, assignment
}

// report writes the node's CacheEntry for entry, with reason as its state.
func (a *agent) report(entry content.Entry, reason, message string) *v1alpha1.CacheEntry {
	a.tn.Helper()
	object := entryobject.New(a.node, entry)
	if cluster.api.Create(a.tn.Context(), object) != nil {
		a.tn.reload(object)
	}
	ready := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: message, LastTransitionTime: metav1.Now()}
	if reason == v1alpha1.ReasonCached {
		ready.Status = metav1.ConditionTrue
	}
	object.Status.Conditions = []metav1.Condition{ready}
	require.NoError(a.tn, cluster.api.Status().Update(a.tn.Context(), object))
	return object
}
