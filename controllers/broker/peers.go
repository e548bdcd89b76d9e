package broker

import (
	"context"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/peercert"
)

func (b *Broker) identity(_ context.Context, node string, request brokerapi.IdentityRequest) (brokerapi.Identity, error) {
	authority, err := b.Authority()
	if err != nil {
		return brokerapi.Identity{}, err
	}
	certificate, err := authority.Identity(node, request.PublicKey)
	return brokerapi.Identity{Certificate: certificate, Authority: authority.Certificate.Raw}, err
}

// peers needs neither the source nor the Secret, so a job gets its bytes from other nodes when those have gone.
func (b *Broker) peers(ctx context.Context, node string, request brokerapi.PeersRequest) (answer brokerapi.Peers, err error) {
	_, item, err := b.claimed(ctx, node, request.AccessRequest)
	if err != nil {
		return answer, err
	}
	if answer.Identity, err = b.identity(ctx, node, request.IdentityRequest); err != nil {
		return answer, err
	}
	if answer.Blob = item.Blob; item.Directory != nil {
		answer.ListingDigest = item.Directory.Digest
	}
	if answer.Ticket = request.Ticket; answer.Ticket == 0 {
		entry := item.Entry
		entry.Key = request.Key // An unversioned item's is the job's own.
		if answer.Ticket, err = b.Lines.Join(ctx, node, entry); err != nil {
			return answer, err
		}
	}
	authority, err := b.Authority()
	if err != nil {
		return answer, err
	}
	if answer.Grant, err = authority.Grant(peercert.Grant{Node: node, Key: request.Key, Ticket: answer.Ticket}, request.PublicKey); err != nil {
		return answer, err
	}
	if answer.Behind = !b.Lines.CatchUp(ctx, answer.Ticket); !answer.Behind {
		answer.Choice, err = b.Lines.Choose(ctx, node, request.Key, answer.Ticket, request.Avoid)
	}
	return answer, err
}
