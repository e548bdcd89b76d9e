package broker

import (
	"context"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/peercert"
)

func (b *Broker) identity(
	_ context.Context, node string, request brokerapi.IdentityRequest,
) (brokerapi.Identity, error) {
	authority, err := b.Authority()
	if err != nil {
		return brokerapi.Identity{}, err
	}
	certificate, err := authority.Identity(node, request.PublicKey)
	return brokerapi.Identity{Certificate: certificate, Authority: authority.Certificate.Raw}, err
}

// peers tells a node where to download an entry from. It uses neither the source nor the Secret, so that a job can
// still get its bytes from other nodes when those are gone.
func (b *Broker) peers(ctx context.Context, node string, request brokerapi.PeersRequest) (brokerapi.Peers, error) {
	var response brokerapi.Peers
	find := b.requestedItem
	if request.Want == brokerapi.Pages {
		find = b.mountedItem
	}
	_, item, err := find(ctx, node, request.AccessRequest)
	if err != nil {
		return response, err
	}
	response.Identity, err = b.identity(ctx, node, request.IdentityRequest)
	if err != nil {
		return response, err
	}
	response.Blob = item.Blob
	if item.Directory != nil {
		response.ListingDigest = item.Directory.Digest
	}
	needsTicket := request.Want&brokerapi.Unpacked == 0
	if needsTicket && request.Ticket == 0 {
		entry := item.Entry
		entry.Key = request.Key // An unversioned item has a different key for each job.
		request.Ticket, err = b.Tracker.Join(ctx, node, entry)
		if err != nil {
			return response, err
		}
	}
	response.Ticket = request.Ticket
	authority, err := b.Authority()
	if err != nil {
		return response, err
	}
	client := peercert.Client{Node: node, Key: request.Key, Ticket: request.Ticket}
	response.ClientCert, err = authority.ClientCert(client, request.PublicKey)
	if err != nil {
		return response, err
	}
	if !b.Tracker.CatchUp(ctx, request.Ticket) {
		response.Behind = true
		return response, nil
	}
	if request.Want == brokerapi.Pages {
		response.Readers, err = b.Tracker.Readers(ctx, node, request.Key)
		return response, err
	}
	response.Choice, response.ManifestDigest, err = b.Tracker.Choose(ctx, node, request)
	if err == nil && needsTicket && len(response.Parents) == 0 {
		response.Permit = authority.Permit(request.Key, request.PublicKey)
		err = b.Tracker.SendToOrigin(ctx, node, request.Key)
	}
	return response, err
}
