package broker

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

const maxRequestBytes = 1 << 20

// Handlers returns the broker's calls by path. Only agentUser may make them.
func (b *Broker) Handlers(agentUser string) map[string]http.Handler {
	auth := &authenticator{client: b.Client, agentUser: agentUser, nodes: cache.NewExpiring()}
	return map[string]http.Handler{
		brokerapi.PathWanted:     serve(auth, b.wanted),
		brokerapi.PathAssign:     serve(auth, b.assign),
		brokerapi.PathCommitPin:  serve(auth, b.commitPin),
		brokerapi.PathReadFailed: serve(auth, b.readFailed),
		brokerapi.PathDamaged:    serve(auth, b.damaged),
		brokerapi.PathQuotas:     serve(auth, b.quotas),
		brokerapi.PathAccess:     serve(auth, b.access),
		brokerapi.PathListing:    serve(auth, b.listing),
		brokerapi.PathLocate:     serve(auth, b.locate),
		brokerapi.PathPrefetch:   serve(auth, b.prefetch),
		brokerapi.PathIdentity:   serve(auth, b.identity),
		brokerapi.PathPeers:      serve(auth, b.peers),
	}
}

// serve returns a handler that authenticates the agent, decodes its request, and passes both to call.
func serve[In, Out any](
	auth *authenticator, call func(ctx context.Context, node string, in In) (Out, error),
) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithTimeout(request.Context(), brokerapi.MaxWait)
		defer cancel()
		node, err := auth.nodeOf(ctx, request)
		if err != nil {
			writeError(ctx, w, http.StatusUnauthorized, err)
			return
		}
		var in In
		if err := json.NewDecoder(http.MaxBytesReader(w, request.Body, maxRequestBytes)).Decode(&in); err != nil {
			writeError(ctx, w, http.StatusBadRequest, err)
			return
		}
		out, err := call(ctx, node, in)
		if err != nil {
			writeError(ctx, w, http.StatusConflict, err)
			return
		}
		if files, isListing := any(out).(*listing.Listing); isListing {
			sendListing(w, files)
			return
		}
		writeJSON(w, http.StatusOK, out)
	})
}

func writeError(ctx context.Context, w http.ResponseWriter, status int, err error) {
	body := brokerapi.Error{Reason: fault.ReasonOf(err), Message: err.Error()}
	switch {
	case body.Reason != fault.Internal:
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		body = brokerapi.Error{Reason: brokerapi.Pending, Message: "the controller is still checking the sources"}
	case ctx.Err() == nil:
		log.FromContext(ctx).Error(err, "Could not answer an agent")
	}
	writeJSON(w, status, body)
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // This fails only if the caller has gone, and it will ask again.
}
