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
	answer.Blob = item.Blob
	if item.Directory != nil {
		answer.ListingDigest = item.Directory.Digest
	}
	inLine := request.Want&brokerapi.Unpacked == 0
	if inLine && request.Ticket == 0 {
		entry := item.Entry
		entry.Key = request.Key // An unversioned item's is the job's own.
		if request.Ticket, err = b.Lines.Join(ctx, node, entry); err != nil {
			return answer, err
		}
	}
	answer.Ticket = request.Ticket
	authority, err := b.Authority()
	if err != nil {
		return answer, err
	}
	client := peercert.Client{Node: node, Key: request.Key, Ticket: request.Ticket}
	if answer.ClientCert, err = authority.ClientCert(client, request.PublicKey); err != nil {
		return answer, err
	}
	if !b.Lines.CatchUp(ctx, request.Ticket) {
		answer.Behind = true
		return answer, nil
	}
	answer.Choice, answer.ManifestDigest, err = b.Lines.Choose(ctx, node, request)
	if err == nil && inLine && len(answer.Parents) == 0 {
		answer.Permit = authority.Permit(request.Key, request.PublicKey)
		err = b.Lines.SendToOrigin(ctx, node, request.Key)
	}
	return answer, err
}
