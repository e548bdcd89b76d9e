package fill

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha512"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/origin"
)

// lateBody sends the headers at once, and waits before the first byte.
type lateBody struct {
	http.ResponseWriter
	delay time.Duration
}

func (l lateBody) WriteHeader(status int) {
	l.ResponseWriter.WriteHeader(status)
	_ = http.NewResponseController(l.ResponseWriter).Flush()
	time.Sleep(l.delay)
}

func TestASlowFirstByteIsNoStall(t *testing.T) {
	const stall, delay = 300 * time.Millisecond, time.Second
	for _, lateHeaders := range []bool{true, false} {
		site := newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *origin.Server) {
			if number > 1 && lateHeaders {
				time.Sleep(delay)
			} else if number > 1 {
				w = lateBody{w, delay}
			}
			plain.ServeHTTP(w, r)
		})
		s := newStage(t)
		require.NoError(t, site.publish(t, small).fillWithin(t.Context(), s, stall, 2*stall))
		s.requireFile(t, small)
	}
}

func TestTheDigestOfAURIIsVerified(t *testing.T) {
	site := newSite(t, nil)
	for _, digest := range []string{
		fmt.Sprintf("md5:%x", md5.Sum(small)), fmt.Sprintf("sha1:%x", sha1.Sum(small)), fmt.Sprintf("sha512:%x", sha512.Sum512(small)),
	} {
		right := site.publish(t, small)
		right.blobs[0].Digest = digest
		right.requireFills(t, small)

		wrong := site.publish(t, otherThan(small))
		wrong.blobs[0].Digest = digest
		err := wrong.fill(t.Context(), newStage(t), aFile)
		assert.Equal(t, fault.ChecksumMismatch, fault.ReasonOf(err))
		assert.ErrorContains(t, err, "the URI demands")
	}
}
