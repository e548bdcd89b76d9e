// Package brokerclient makes the agent's calls to the controller.
package brokerclient

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

// A replica on a node that has lost power answers nothing, so each try is cut short, and the next may reach the other.
const (
	dialTimeout   = 2 * time.Second
	answerTimeout = brokerapi.MaxWait + 2*time.Second
	callTimeout   = time.Minute
)

// Client calls the broker. If that gives no answer, the error is fault.ControllerUnavailable.
type Client struct {
	// URL is the broker's scheme, host and port.
	URL string
	// TokenFile is read for each call, as kubelet renews it.
	TokenFile string
	// CABundle fetches the certificates that vouch for the broker.
	CABundle func(context.Context) ([]byte, error)

	transport atomic.Pointer[http.Transport]
}

// Wanted fails with brokerapi.ClaimEnded once the claim's pod is gone or going.
func (c *Client) Wanted(ctx context.Context, claim brokerapi.Claim) error {
	return c.call(ctx, brokerapi.PathWanted, claim, &struct{}{})
}

// Assign returns the revision that a claim gets.
func (c *Client) Assign(ctx context.Context, request brokerapi.AssignmentRequest) (brokerapi.Assignment, error) {
	var assignment brokerapi.Assignment
	err := c.call(ctx, brokerapi.PathAssign, request, &assignment)
	return assignment, err
}

// CommitPin commits the job's pin to an assignment, so that all of the job's pods get the same revision.
func (c *Client) CommitPin(ctx context.Context, request brokerapi.CommitPinRequest) error {
	return c.call(ctx, brokerapi.PathCommitPin, request, &struct{}{})
}

var errPending = fault.New(brokerapi.Pending, "the broker has not been asked yet")

// Access returns what it takes to fetch an entry. It waits while the controller is asking the source.
func (c *Client) Access(ctx context.Context, request brokerapi.AccessRequest) (access brokerapi.Access, err error) {
	for err = errPending; fault.ReasonOf(err) == brokerapi.Pending; {
		err = c.call(ctx, brokerapi.PathAccess, request, &access)
	}
	return access, err
}

// Listing opens the packed listing of an entry whose Access has none. ctx bounds the transfer.
func (c *Client) Listing(ctx context.Context, request brokerapi.AccessRequest) (body io.ReadCloser, err error) {
	for err = errPending; fault.ReasonOf(err) == brokerapi.Pending; {
		body, err = c.open(ctx, brokerapi.PathListing, request)
	}
	return body, err
}

// Prefetch returns the entry that a JobCache asks this node for.
func (c *Client) Prefetch(ctx context.Context, request brokerapi.AccessRequest) (wanted brokerapi.Prefetch, err error) {
	err = c.call(ctx, brokerapi.PathPrefetch, request, &wanted)
	return wanted, err
}

// Quotas returns the quota of each namespace.
func (c *Client) Quotas(ctx context.Context, namespaces []string) (quotas map[string]amount.Quota, err error) {
	err = c.call(ctx, brokerapi.PathQuotas, namespaces, &quotas)
	return quotas, err
}

// ReadFailed has a pod told why its read failed.
func (c *Client) ReadFailed(ctx context.Context, failure brokerapi.ReadFailure) error {
	return c.call(ctx, brokerapi.PathReadFailed, failure, &struct{}{})
}

// Damaged has a pod told that its files were damaged on the disk, or have been repaired.
func (c *Client) Damaged(ctx context.Context, damage brokerapi.Damage) error {
	return c.call(ctx, brokerapi.PathDamaged, damage, &struct{}{})
}

// Identity returns the certificates with which the agent serves its peers.
func (c *Client) Identity(ctx context.Context, request brokerapi.IdentityRequest) (identity brokerapi.Identity, err error) {
	err = c.call(ctx, brokerapi.PathIdentity, request, &identity)
	return identity, err
}

// Peers returns the nodes to take an entry from.
func (c *Client) Peers(ctx context.Context, request brokerapi.PeersRequest) (peers brokerapi.Peers, err error) {
	err = c.call(ctx, brokerapi.PathPeers, request, &peers)
	return peers, err
}

func (c *Client) call(ctx context.Context, path string, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	body, err := c.open(ctx, path, in)
	if err != nil {
		return err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(out); err != nil {
		return fault.New(fault.ControllerUnavailable, "the jobcache controller's answer was cut short: %w", err)
	}
	return nil
}

// open returns the body of a successful answer.
func (c *Client) open(ctx context.Context, path string, in any) (io.ReadCloser, error) {
	response, err := c.post(ctx, path, in)
	if err != nil {
		return nil, fault.New(fault.ControllerUnavailable, "the jobcache controller cannot be reached: %w", err)
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var answer brokerapi.Error
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Reason == "" {
		return nil, fault.New(fault.ControllerUnavailable, "the jobcache controller answered %s", response.Status)
	}
	if answer.Reason == fault.Internal {
		answer.Reason = fault.ControllerUnavailable
	}
	return nil, fault.New(answer.Reason, "%s", answer.Message)
}

func (c *Client) post(ctx context.Context, path string, in any) (*http.Response, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	token, err := os.ReadFile(c.TokenFile)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	request.Header["Idempotency-Key"] = nil // lets net/http retry on a connection that had gone stale
	transport, err := c.trusting(ctx)
	if err != nil {
		return nil, err
	}
	response, err := transport.RoundTrip(request)
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		c.transport.CompareAndSwap(transport, nil) // the CA was renewed
	}
	if err != nil {
		transport.CloseIdleConnections()
	}
	return response, err
}

func (c *Client) trusting(ctx context.Context) (*http.Transport, error) {
	if transport := c.transport.Load(); transport != nil {
		return transport, nil
	}
	bundle, err := c.CABundle(ctx)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(bundle) {
		return nil, errors.New("it has not published its certificate yet")
	}
	transport := &http.Transport{
		DialContext:         (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSClientConfig:     &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS13},
		TLSHandshakeTimeout: answerTimeout, ResponseHeaderTimeout: answerTimeout,
		MaxIdleConnsPerHost: 4, IdleConnTimeout: time.Minute,
	}
	c.transport.Store(transport)
	return transport, nil
}
