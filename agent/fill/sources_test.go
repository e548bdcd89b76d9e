package fill

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	testorigin "github.com/jobcache/jobcache/test/origin"
)

func eachSize(t *testing.T, test func(t *testing.T, data []byte)) {
	for name, data := range sizes {
		t.Run(name, func(t *testing.T) { test(t, data) })
	}
}

func otherThan(data []byte) []byte {
	return slices.Concat(data[1:], data[:1])
}

func TestServersThatMishandleRanges(t *testing.T) {
	for name, change := range map[string]func(r *http.Request, number int64){
		"ignores them": func(r *http.Request, _ int64) { r.Header.Del("Range") },
		"honours every other": func(r *http.Request, number int64) {
			if number%2 == 0 {
				r.Header.Del("Range")
			}
		},
		"stops honouring them": func(r *http.Request, number int64) {
			if number > 3 {
				r.Header.Del("Range")
			}
		},
		"answers 206 from another offset": func(r *http.Request, number int64) {
			if number > 1 && r.Header.Get("Range") != "" {
				r.Header.Set("Range", "bytes=7-")
			}
		},
		"sends on to the end": func(r *http.Request, _ int64) {
			if start, _, ok := strings.Cut(r.Header.Get("Range"), "-"); ok {
				r.Header.Set("Range", start+"-")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
				change(r, number)
				plain.ServeHTTP(w, r)
			}).publish(t, large).requireFills(t, large)
		})
	}
}

func TestCutsAreResumed(t *testing.T) {
	eachSize(t, func(t *testing.T, data []byte) {
		file := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
			plain.ServeHTTP(&broken{ResponseWriter: w, left: max(len(data)/10, 300_000)}, r)
		}).publish(t, data)
		s := newStage(t)
		require.NoError(t, file.fill(t.Context(), s, aFile))
		s.requireFile(t, data)
		assert.InDelta(t, len(data), s.fetched.Load(), 1, "no byte comes twice")
	})
}

func TestCutOfAServerWithoutRanges(t *testing.T) {
	eachSize(t, func(t *testing.T, data []byte) {
		newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
			r.Header.Del("Range")
			if number < 5 {
				w = &broken{ResponseWriter: w, left: len(data) / 2}
			}
			plain.ServeHTTP(w, r)
		}).publish(t, data).requireFills(t, data)
	})
}

func TestStallsAreResumed(t *testing.T) {
	eachSize(t, func(t *testing.T, data []byte) {
		file := newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
			if number == 2 {
				w = &broken{ResponseWriter: w, left: 500_000, end: func() { <-r.Context().Done() }}
			}
			plain.ServeHTTP(w, r)
		}).publish(t, data)
		s := newStage(t)
		require.NoError(t, file.fillWithin(t.Context(), s, 500*time.Millisecond, time.Minute))
		s.requireFile(t, data)
		assert.Less(t, s.fetched.Load(), int64(len(data)+100))
	})
}

func TestAFileThatAlwaysEndsShortFails(t *testing.T) {
	for name, wrap := range map[string]func(http.ResponseWriter) http.ResponseWriter{
		"with a length":    func(w http.ResponseWriter) http.ResponseWriter { return w },
		"without a length": withoutLength,
	} {
		t.Run(name, func(t *testing.T) {
			file := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
				r.Header.Del("Range")
				plain.ServeHTTP(wrap(&broken{ResponseWriter: w, left: len(small) - 1}), r)
			}).publish(t, small)
			requireFault(t, file.fillWithin(t.Context(), newStage(t), time.Minute, 300*time.Millisecond), fault.SourceUnavailable, "no progress")
		})
	}
}

func TestADeadServerIsGivenUp(t *testing.T) {
	site := newSite(t, nil)
	file := site.publish(t, large)
	site.Down()
	requireFault(t, file.fillWithin(t.Context(), newStage(t), time.Minute, 300*time.Millisecond), fault.SourceUnavailable, "connection refused")
}

// labels are the ways in which a server may name a version.
var labels = map[string]func(http.Header){
	"strong ETag":        func(h http.Header) { h.Del("Last-Modified") },
	"weak ETag":          func(h http.Header) { h.Del("Last-Modified"); h.Set("ETag", "W/"+h.Get("ETag")) },
	"only Last-Modified": func(h http.Header) { h.Del("ETag") },
}

func TestAChangeIsNoticedAndNeverMixed(t *testing.T) {
	for name, label := range labels {
		t.Run(name, func(t *testing.T) {
			eachSize(t, func(t *testing.T, data []byte) {
				site := newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
					if number == 3 {
						w = &broken{ResponseWriter: w, left: 300_000, end: func() { plain.Put("file", otherThan(data)) }}
					}
					plain.ServeHTTP(edited{w, label}, r)
				})
				file, s := site.publish(t, data), newStage(t)
				require.NotEmpty(t, file.blobs[0].Version, "with no version it would not be cached")
				require.Equal(t, file.blobs, pin(t, site.url+"file", nil).blobs)
				requireFault(t, file.fill(t.Context(), s, aFile), fault.SourceChanged, "start a new job")

				current := pin(t, site.url+"file", nil)
				require.NotEqual(t, file.blobs[0].Version, current.blobs[0].Version)
				require.NoError(t, current.fill(t.Context(), s, aFile))
				s.requireFile(t, otherThan(data))
			})
		})
	}
}

func TestAFileWithNoVersionStartsAgainAfterACut(t *testing.T) {
	old, current := files{"old": string(small)}, files{"current": string(otherThan(small))}
	for _, entry := range []content.Entry{aFile, anArchive} {
		t.Run(string(entry.Kind), func(t *testing.T) {
			replacement := tarGzOf(t, current)
			site := newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
				if number == 2 {
					w = &broken{ResponseWriter: w, left: 600_000, end: func() { plain.Put("file", replacement) }}
				}
				plain.ServeHTTP(w, r)
			})
			site.SetValidators(false)
			s := newStage(t)
			require.NoError(t, site.publish(t, tarGzOf(t, old)).fill(t.Context(), s, entry))
			if entry.Kind == content.File {
				s.requireFile(t, replacement)
			} else {
				s.requireTree(t, current)
			}
		})
	}
}

func TestThrottlingIsWaitedOut(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			var mu sync.Mutex
			var asked []time.Time
			newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
				mu.Lock()
				defer mu.Unlock()
				asked = append(asked, time.Now())
				switch number {
				case 2:
					w.Header().Set("Retry-After", "1")
					fallthrough
				case 3:
					w.WriteHeader(status)
				default:
					plain.ServeHTTP(w, r)
				}
			}).publish(t, small).requireFills(t, small)
			mu.Lock()
			defer mu.Unlock()
			require.Len(t, asked, 4)
			assert.GreaterOrEqual(t, asked[2].Sub(asked[1]), time.Second)
			assert.GreaterOrEqual(t, asked[3].Sub(asked[2]), 200*time.Millisecond)
		})
	}
}

func TestAPauseOfHoursIsHandedToTheCaller(t *testing.T) {
	file := newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
		if number == 1 {
			plain.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Retry-After", "7200")
		w.WriteHeader(http.StatusTooManyRequests)
	}).publish(t, large)
	var failure *fault.Error
	require.ErrorAs(t, file.fill(t.Context(), newStage(t), aFile), &failure)
	assert.Equal(t, 2*time.Hour, failure.RetryAfter)
}

func TestAServerThatBearsOneConnection(t *testing.T) {
	var open atomic.Int64
	newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		defer open.Add(-1)
		if open.Add(1) > 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		plain.ServeHTTP(w, r)
	}).publish(t, large).requireFills(t, large)
}

func TestContentEncodingIsNotUndone(t *testing.T) {
	members := files{"a": string(small)}
	archive := tarGzOf(t, members)
	file := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		plain.ServeHTTP(edited{w, func(h http.Header) { h.Set("Content-Encoding", "gzip") }}, r)
	}).publish(t, archive)
	file.requireFills(t, archive)
	s := newStage(t)
	require.NoError(t, file.fill(t.Context(), s, content.Entry{Kind: content.Archive, SHA256: sha256Of(archive)}))
	s.requireTree(t, members)
}

func TestCredentialsStayBehindOnARedirect(t *testing.T) {
	storage := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		assert.Empty(t, r.Header.Get("Authorization")+r.Header.Get("Referer"))
		plain.ServeHTTP(w, r)
	})
	storage.Put("file", large)
	portal := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, _ *testorigin.Server) {
		assert.Equal(t, "Bearer hush", r.Header.Get("Authorization"))
		http.Redirect(w, r, storage.url+"file", http.StatusFound)
	})
	pin(t, portal.url+"latest?sig=hush", source.Secret{"token": []byte("hush")}).requireFills(t, large)
}

func TestARedirectWhoseSignatureExpires(t *testing.T) {
	var used sync.Map
	newSite(t, func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server) {
		if r.URL.RawQuery == "" {
			http.Redirect(w, r, fmt.Sprint("/file?once=", number), http.StatusTemporaryRedirect)
		} else if _, again := used.LoadOrStore(r.URL.RawQuery, true); again {
			w.WriteHeader(http.StatusForbidden)
		} else {
			plain.ServeHTTP(w, r)
		}
	}).publish(t, large).requireFills(t, large)
}

func TestASignedURL(t *testing.T) {
	const query = "X-Amz-Signature=hush%2B%2f&b=2&a=1"
	site := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		assert.Equal(t, "GET "+query, r.Method+" "+r.URL.RawQuery)
		plain.ServeHTTP(w, r)
	})
	site.Put("file", large)
	file := pin(t, site.url+"file?"+query, nil)
	s := newStage(t)
	require.NoError(t, file.fill(t.Context(), s, aFile))
	s.requireFile(t, large)
	stored, err := os.ReadFile(filepath.Join(s.MetaDir(), manifest.RecordsFile))
	require.NoError(t, err)
	assert.NotContains(t, string(stored), "hush")

	site.ForceStatus("file", http.StatusForbidden)
	err = file.fill(t.Context(), newStage(t), aFile)
	requireFault(t, err, fault.AccessDenied, "signature has expired")
	assert.NotContains(t, err.Error(), "hush")
}
