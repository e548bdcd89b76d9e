package brokerapi

import (
	"net/netip"

	"github.com/jobcache/jobcache/internal/source"
)

// PathLocate takes a LocateRequest and gives a Located.
const PathLocate = "/broker/v1/locate"

// LocateRequest asks whose an address is, before an agent dials it for a namespace.
type LocateRequest struct {
	Namespace string     `json:"namespace"`
	Address   netip.Addr `json:"address"`
}

// Located is the address's place for that namespace.
type Located struct {
	Place source.Place `json:"place"`
}
