package broker

import (
	"context"

	"github.com/jobcache/jobcache/internal/brokerapi"
)

func (b *Broker) locate(ctx context.Context, _ string, request brokerapi.LocateRequest) (brokerapi.Located, error) {
	place, err := b.Access.Locate(ctx, request.Namespace, request.Address)
	return brokerapi.Located{Place: place}, err
}
