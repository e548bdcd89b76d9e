package origin

import (
	"net/http"
	"sync"
	"time"
)

// Balancing says what a Balancer distributes among its replicas, round robin.
type Balancing string

// The kinds of balancing.
const (
	PerConnection Balancing = "per connection"
	PerRequest    Balancing = "per request"
)

// Balancer is a handler with several servers behind it. Each gives a file its own ETag and Last-Modified.
type Balancer struct {
	// Replicas do not listen by themselves.
	Replicas []*Server

	balancing   Balancing
	mu          sync.Mutex
	turns       int
	connections map[string]*Server
}

// NewBalancer returns a Balancer of that many replicas.
func NewBalancer(replicas int, balancing Balancing) *Balancer {
	b := &Balancer{balancing: balancing, connections: map[string]*Server{}}
	for i := range replicas {
		replica := newServer()
		replica.lastModified = replica.lastModified.Add(-time.Duration(i) * time.Hour)
		b.Replicas = append(b.Replicas, replica)
	}
	return b
}

// Put serves data at a path on every replica, as a new version.
func (b *Balancer) Put(name string, data []byte) {
	for _, replica := range b.Replicas {
		replica.Put(name, data)
	}
}

// Sent returns a path's count over all replicas.
func (b *Balancer) Sent(name string) (total Count) {
	for _, replica := range b.Replicas {
		total = total.plus(replica.Sent(name))
	}
	return total
}

func (b *Balancer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b.choose(r.RemoteAddr).ServeHTTP(w, r)
}

func (b *Balancer) choose(connection string) *Server {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.balancing == PerRequest || b.connections[connection] == nil {
		b.connections[connection] = b.Replicas[b.turns%len(b.Replicas)]
		b.turns++
	}
	return b.connections[connection]
}
