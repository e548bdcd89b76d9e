package web

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// quirk is one way in which real servers differ. Each call of wrap has state of its own.
type quirk struct {
	name string
	wrap func(t *testing.T, next http.Handler) http.HandlerFunc
}

func stateless(name string, handle func(w http.ResponseWriter, r *http.Request, next http.Handler)) quirk {
	return quirk{name, func(_ *testing.T, next http.Handler) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) { handle(w, r, next) }
	}}
}

// rewriting edits each response before it is sent.
func rewriting(name string, edit func(r *http.Request, answer *httptest.ResponseRecorder)) quirk {
	return stateless(name, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		answer := httptest.NewRecorder()
		next.ServeHTTP(answer, r)
		edit(r, answer)
		for name, values := range answer.Header() {
			w.Header()[name] = values
		}
		w.WriteHeader(answer.Code)
		if answer.Header().Get("Content-Length") == "" {
			_ = http.NewResponseController(w).Flush()
		}
		_, _ = answer.Body.WriteTo(w)
	})
}

func serveBytes(data []byte, etag string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		if etag != "" {
			w.Header().Set("ETag", etag)
		}
		http.ServeContent(w, r, "", longAgo, bytes.NewReader(data))
	}
}

func nginxTag(size int) string { return fmt.Sprintf(`"%x-%x"`, longAgo.Unix(), size) }

var labelQuirks = []quirk{
	rewriting("a weak ETag", func(_ *http.Request, a *httptest.ResponseRecorder) { a.Header().Set("ETag", `W/"a"`) }),
	rewriting("a hash as ETag", func(_ *http.Request, a *httptest.ResponseRecorder) {
		a.Header().Set("ETag", `"9e107d9d372bb6826bd81d3542a419d6"`)
	}),
	rewriting("no ETag", func(_ *http.Request, a *httptest.ResponseRecorder) { a.Header().Del("ETag") }),
	rewriting("no validators", func(_ *http.Request, a *httptest.ResponseRecorder) {
		a.Header().Del("ETag")
		a.Header().Del("Last-Modified")
	}),
}

func rewritingParts(name string, edit func(a *httptest.ResponseRecorder, first, last, total int)) quirk {
	return rewriting(name, func(_ *http.Request, a *httptest.ResponseRecorder) {
		var first, last, total int
		if n, _ := fmt.Sscanf(a.Header().Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &total); n == 3 {
			edit(a, first, last, total)
		}
	})
}

func wrongContentRange(name string, value func(first, last, total int) string) quirk {
	return rewritingParts("Content-Range "+name, func(a *httptest.ResponseRecorder, first, last, total int) {
		a.Header().Set("Content-Range", value(first, last, total))
	})
}

func span(first, last, total int) string { return fmt.Sprintf("bytes %d-%d/%d", first, last, total) }

var rangeQuirks = []quirk{
	stateless("ignores Range", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.Header.Del("Range")
		next.ServeHTTP(w, r)
	}),
	wrongContentRange("is empty", func(_, _, _ int) string { return "" }),
	wrongContentRange("has no total", func(first, last, _ int) string { return fmt.Sprintf("bytes %d-%d/*", first, last) }),
	wrongContentRange("has the part's size", func(first, last, _ int) string { return span(first, last, last-first+1) }),
	wrongContentRange("has one byte too few", func(first, last, total int) string { return span(first, last, total-1) }),
	wrongContentRange("has one byte too many", func(first, last, total int) string { return span(first, last, total+1) }),
	wrongContentRange("ends one late", func(first, last, total int) string { return span(first, last+1, total) }),
	wrongContentRange("starts one late", func(first, last, total int) string { return span(first+1, last+1, total) }),
	rewritingParts("a part with status 200", func(a *httptest.ResponseRecorder, _, _, _ int) { a.Code = http.StatusOK }),
	rewritingParts("a part with status 200 and no Content-Range", func(a *httptest.ResponseRecorder, _, _, _ int) {
		a.Code = http.StatusOK
		a.Header().Del("Content-Range")
	}),
	rewritingParts("a part with no bytes", func(a *httptest.ResponseRecorder, _, _, _ int) { a.Body.Reset() }),
	stateless("the whole, labelled as the part", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		part := httptest.NewRecorder()
		next.ServeHTTP(part, r)
		r.Header.Del("Range")
		rewriting("", func(_ *http.Request, whole *httptest.ResponseRecorder) {
			if part.Code == http.StatusPartialContent {
				whole.Code = part.Code
				whole.Header().Set("Content-Range", part.Header().Get("Content-Range"))
			}
		}).wrap(nil, next)(w, r)
	}),
}

var framingQuirks = []quirk{
	rewriting("no length", func(_ *http.Request, a *httptest.ResponseRecorder) { a.Header().Del("Content-Length") }),
	rewriting("203", func(_ *http.Request, a *httptest.ResponseRecorder) {
		if a.Code == http.StatusOK {
			a.Code = http.StatusNonAuthoritativeInfo
		}
	}),
	rewriting("a wrong length on HEAD", func(r *http.Request, a *httptest.ResponseRecorder) {
		if r.Method == http.MethodHead {
			a.Header().Set("Content-Length", "7")
		}
	}),
	stateless("HTTP/1.0", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		answer := httptest.NewRecorder()
		next.ServeHTTP(answer, r)
		answer.Header().Del("Content-Length")
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = fmt.Fprintf(conn, "HTTP/1.0 %d Any\r\n", answer.Code)
		_ = answer.Header().Write(conn)
		_, _ = io.WriteString(conn, "\r\n")
		_, _ = answer.Body.WriteTo(conn)
	}),
}

// objections are the ways to say no.
func objections() map[string]http.HandlerFunc {
	ways := map[string]http.HandlerFunc{"a reset": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }}
	for _, status := range []int{400, 403, 404, 405, 406, 412, 416, 500, 501, 502} {
		ways[strconv.Itoa(status)] = func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", status) }
	}
	return ways
}

func dislikeQuirks() (quirks []quirk) {
	conditional := regexp.MustCompile(`\bIf-`)
	for what, disliked := range map[string]func(*http.Request) bool{
		"Range":           func(r *http.Request) bool { return r.Header.Get("Range") != "" },
		"later ranges":    func(r *http.Request) bool { return r.Header.Get("Range") != "" && r.Header.Get("Range") != "bytes=0-0" },
		"Accept-Encoding": func(r *http.Request) bool { return r.Header.Get("Accept-Encoding") != "" },
		"other clients":   func(r *http.Request) bool { return !strings.HasPrefix(r.UserAgent(), "curl/") },
		"HEAD, conditions or no Accept": func(r *http.Request) bool {
			return r.Method != http.MethodGet || conditional.MatchString(fmt.Sprint(r.Header)) || r.Header.Get("Accept") == ""
		},
	} {
		ways := objections()
		if what == "other clients" {
			ways["a page"] = serveAs("text/html", signInPage)
		}
		for how, object := range ways {
			quirks = append(quirks, stateless(how+" for "+what, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if disliked(r) {
					next = object
				}
				next.ServeHTTP(w, r)
			}))
		}
	}
	return quirks
}

func oneConnection(status int) quirk {
	return quirk{fmt.Sprint(status, " for a second connection"), func(_ *testing.T, next http.Handler) http.HandlerFunc {
		var byClient sync.Map
		return func(w http.ResponseWriter, r *http.Request) {
			client, _, _ := net.SplitHostPort(r.RemoteAddr)
			stored, _ := byClient.LoadOrStore(client, new(sync.Mutex))
			busy := stored.(*sync.Mutex)
			if !busy.TryLock() {
				w.WriteHeader(status)
				return
			}
			defer busy.Unlock()
			time.Sleep(2 * time.Millisecond) // Requests that are sent together should meet.
			next.ServeHTTP(w, r)
		}
	}}
}

var connectionQuirks = []quirk{oneConnection(403), oneConnection(404), oneConnection(503)}

func redirect(w http.ResponseWriter, status int, location string) {
	w.Header().Set("Location", location)
	w.WriteHeader(status)
}

// redirecting serves the file only at the path and query that the Location decodes to.
func redirecting(status int, location, path, name string) quirk {
	return stateless(fmt.Sprint(status, " to ", location), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Path == path && r.FormValue("name") == name {
			next.ServeHTTP(w, r)
		} else {
			redirect(w, status, location)
		}
	})
}

func redirectingTimes(times int) quirk {
	return stateless(fmt.Sprint(times, " redirects"), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if done, _ := strconv.Atoi(strings.TrimPrefix(r.URL.Path, "/hop/")); done < times {
			redirect(w, http.StatusFound, fmt.Sprint("/hop/", done+1))
			return
		}
		next.ServeHTTP(w, r)
	})
}

// oneUse redirects to a new link each time, made from a format, and counts the links that are used again.
func oneUse(format string, reused *atomic.Int64) quirk {
	return quirk{"one-use links like " + format, func(_ *testing.T, next http.Handler) http.HandlerFunc {
		var issued atomic.Int64
		var used sync.Map
		return func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasPrefix(r.URL.Path, "/once") {
				redirect(w, http.StatusFound, fmt.Sprintf(format, issued.Add(1)))
			} else if _, again := used.LoadOrStore(r.RequestURI, true); again {
				reused.Add(1)
				w.WriteHeader(http.StatusGone)
			} else {
				next.ServeHTTP(w, r)
			}
		}
	}}
}

var redirectQuirks = []quirk{
	redirecting(301, "/a b/c d.bin?name=e f", "/a b/c d.bin", "e f"),
	redirecting(302, "/données/模型.bin?name=é", "/données/模型.bin", "é"),
	redirecting(303, "/caf\xe9.bin", "/caf\xe9.bin", ""),
	redirecting(307, "/100%25.bin#part", "/100%.bin", ""),
	redirecting(308, "../x/./y/../z.bin", "/x/z.bin", ""),
	redirecting(300, "/choice.bin", "/choice.bin", ""),
	redirectingTimes(50),
	oneUse("/once/%d/weights.bin", new(atomic.Int64)),
	oneUse("/once?token=%d", new(atomic.Int64)),
	stateless("a cookie", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch _, err := r.Cookie("pass"); {
		case r.URL.Path != "/store/f":
			http.SetCookie(w, &http.Cookie{Name: "pass", Value: "1", Path: "/store"})
			redirect(w, http.StatusFound, "/store/f")
		case err != nil:
			w.WriteHeader(http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	}),
	{"another server", func(t *testing.T, next http.Handler) http.HandlerFunc {
		other := strings.Replace(serve(t, next.ServeHTTP), "http://127.0.0.1", "HTTP://LocalHost", 1)
		return func(w http.ResponseWriter, _ *http.Request) { redirect(w, http.StatusFound, other+"/f") }
	}},
}

// fatalQuirks keep curl from the file too.
var fatalQuirks = []quirk{
	redirectingTimes(51),
	stateless("is gone", func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusNotFound) }),
	stateless("is barred", func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusForbidden) }),
	stateless("is broken", func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }),
}
