package brokerapi

import (
	"net/netip"

	"github.com/jobcache/jobcache/internal/source"
)

// PathLocate takes a LocateRequest and returns a Located.
const PathLocate = "/broker/v1/locate"

// LocateRequest asks who owns an address. An agent sends it before it dials the address on behalf of a namespace.
type LocateRequest struct {
	Namespace string     `json:"namespace"`
	Address   netip.Addr `json:"address"`
}

// Located says where the address is, from the point of view of that namespace.
type Located struct {
	Place source.Place `json:"place"`
}
