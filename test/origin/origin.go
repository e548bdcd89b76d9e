// Package origin is an HTTP server of files for tests, the demo and benchmarks. It counts what it sends,
// and can be slow, stall, fail or go away.
package origin

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"sync"
	"time"
)

// Server serves files by path. A path's leading slash is optional. All methods are safe for concurrent use.
type Server struct {
	address string

	mu           sync.Mutex
	server       *http.Server // nil while down
	files        map[string]file
	lastModified time.Time
	noValidators bool
	token        string
	rate         int64
	statuses     map[string]int
	gates        map[string]*Gate
	counts       map[route]Count
}

type file struct {
	data     []byte
	diskPath string // used instead of data if set
	etag     string
	modified time.Time
}

func newServer() *Server {
	return &Server{
		files:        map[string]file{},
		lastModified: time.Now().Add(-24 * time.Hour),
		statuses:     map[string]int{},
		gates:        map[string]*Gate{},
		counts:       map[route]Count{},
	}
}

// Start listens on an address such as "10.77.0.1:0". The caller ends with Down.
func Start(address string) (*Server, error) {
	s := newServer()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	s.address = listener.Addr().String()
	s.serve(listener)
	return s, nil
}

func (s *Server) serve(listener net.Listener) {
	server := &http.Server{Handler: s, ReadHeaderTimeout: time.Minute}
	s.server = server
	go func() { _ = server.Serve(listener) }() // ends with Down
}

// Down cuts every connection and refuses new ones. Files and counts stay.
func (s *Server) Down() {
	s.mu.Lock()
	server := s.server
	s.server = nil
	s.mu.Unlock()
	if server != nil {
		_ = server.Close()
	}
}

// Up listens again, on the same port.
func (s *Server) Up() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server != nil {
		return nil
	}
	listener, err := net.Listen("tcp", s.address)
	if err != nil {
		return err
	}
	s.serve(listener)
	return nil
}

// URL returns the address of a path.
func (s *Server) URL(name string) string {
	return (&url.URL{Scheme: "http", Host: s.address, Path: clean(name)}).String()
}

// Put serves data at a path, as a new version, and returns its URL. Responses under way keep the old bytes.
func (s *Server) Put(name string, data []byte) string { return s.put(name, file{data: data}) }

// PutFile is Put for a file on disk, which is opened for each request.
func (s *Server) PutFile(name, diskPath string) string { return s.put(name, file{diskPath: diskPath}) }

func (s *Server) put(name string, f file) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Last-Modified has whole seconds, and must differ between versions.
	s.lastModified = s.lastModified.Add(time.Second)
	f.modified = s.lastModified
	f.etag = fmt.Sprintf(`"%x"`, s.lastModified.UnixNano())
	s.files[clean(name)] = f
	return s.URL(name)
}

// Delete makes a path answer 404.
func (s *Server) Delete(name string) { s.locked(func() { delete(s.files, clean(name)) }) }

// SetValidators says whether responses carry ETag and Last-Modified. They do at first.
func (s *Server) SetValidators(on bool) { s.locked(func() { s.noValidators = !on }) }

// RequireToken makes requests without this bearer token answer 401. An empty token admits all.
func (s *Server) RequireToken(token string) { s.locked(func() { s.token = token }) }

// SetRate caps each connection's bytes a second, for responses that start later. Zero lifts the cap.
func (s *Server) SetRate(bytesPerSecond int64) { s.locked(func() { s.rate = bytesPerSecond }) }

// ForceStatus makes a path answer with an error status. Zero restores it.
func (s *Server) ForceStatus(name string, status int) {
	s.locked(func() { s.statuses[clean(name)] = status })
}

func (s *Server) locked(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func clean(name string) string { return path.Clean("/" + name) }

// ServeHTTP lets a test put a server of its own in front, which misbehaves in other ways.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	client, _, _ := net.SplitHostPort(r.RemoteAddr)
	key := route{path: clean(r.URL.Path), client: client}
	s.count(key, Count{Requests: 1})

	s.mu.Lock()
	f, found := s.files[key.path]
	status, token, noValidators, rate := s.statuses[key.path], s.token, s.noValidators, s.rate
	s.mu.Unlock()

	switch {
	case status != 0:
	case token != "" && r.Header.Get("Authorization") != "Bearer "+token:
		status = http.StatusUnauthorized
	case !found:
		status = http.StatusNotFound
	}
	if status != 0 {
		http.Error(w, http.StatusText(status), status)
		return
	}

	var content io.ReadSeeker = bytes.NewReader(f.data)
	if f.diskPath != "" {
		onDisk, err := os.Open(f.diskPath)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		defer onDisk.Close()
		content = onDisk
	}
	if noValidators {
		f.modified = time.Time{}
	} else {
		w.Header().Set("ETag", f.etag)
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(&body{ResponseWriter: w, ctx: r.Context(), server: s, route: key, rate: rate}, r, "", f.modified, content)
}
