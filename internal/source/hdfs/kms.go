package hdfs

import (
	"context"
	"net/http"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const maxKeyResponseBytes = 1 << 20

// kmsTransport gives the library's requests for keys a context, and tells a dead KMS from a refusal.
type kmsTransport struct {
	ctx  context.Context
	next http.RoundTripper
}

func (t kmsTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(req.WithContext(t.ctx))
	if err == nil && resp.StatusCode >= http.StatusInternalServerError {
		_ = resp.Body.Close()
		err = source.StatusFault(resp)
	}
	if err != nil {
		err = source.TransportFault(err)
		return nil, fault.New(fault.ReasonOf(err), "cannot use the KMS %s: %w", req.URL.Host, err)
	}
	resp.Body = http.MaxBytesReader(nil, resp.Body, maxKeyResponseBytes)
	return resp, nil
}
