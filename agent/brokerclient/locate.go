package brokerclient

import (
	"context"
	"net/netip"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// placeAge lets the many connections of one download share an answer.
	placeAge = 2 * time.Second
	// A silent broker must leave a dial time to connect, and the next dials need not wait for it.
	locateTimeout, outageAge = 1500 * time.Millisecond, 10 * time.Second
	placesKept               = 4096
)

// Locator is a source.Locator that asks the broker, so that an agent needs no right to list pods or Services.
type Locator struct {
	broker *Client
	places *lru.Cache
	asking singleflight.Group
}

type knownPlace struct {
	place source.Place
	until time.Time
}

// NewLocator returns a Locator that asks broker.
func NewLocator(broker *Client) *Locator {
	return &Locator{broker: broker, places: lru.New(placesKept)}
}

// Locate says whose an address is. While the broker gives no answer, running pods must read on: an address keeps
// its last place, one outside the cluster's ranges is open, and any other is an error.
func (l *Locator) Locate(ctx context.Context, tenant source.Tenant, addr netip.Addr) (source.Place, error) {
	inCluster := source.Covers(tenant.Ranges, addr)
	// A private address is asked about all the same, as the cluster may have grown since Ranges was made.
	if !inCluster && !addr.IsPrivate() {
		return source.PlaceOpen, nil
	}
	key := tenant.Namespace + " " + addr.String()
	place, err, _ := l.asking.Do(key, func() (any, error) {
		value, _ := l.places.Get(key)
		last, known := value.(knownPlace)
		if time.Now().Before(last.until) {
			return last.place, nil
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), locateTimeout)
		defer cancel()
		var answer brokerapi.Located
		request := brokerapi.LocateRequest{Namespace: tenant.Namespace, Address: addr}
		age := outageAge
		switch err := l.broker.call(ctx, brokerapi.PathLocate, request, &answer); {
		case err == nil:
			age = placeAge
		case known:
			answer.Place = last.place
		case inCluster:
			return source.Place(""), err
		default:
			answer.Place = source.PlaceOpen
		}
		l.places.Add(key, knownPlace{place: answer.Place, until: time.Now().Add(age)})
		return answer.Place, nil
	})
	return place.(source.Place), err
}
