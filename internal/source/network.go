package source

// Network is the only way out for a source: the platform team's address guard, proxy and CA bundle.
type Network struct{}
