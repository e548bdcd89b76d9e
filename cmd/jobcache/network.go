package main

import (
	"errors"
	"io/fs"
	"os"

	"github.com/spf13/pflag"

	"github.com/jobcache/jobcache/internal/source"
)

// networkFlags adds the flags that say how sources are reached. Call the returned function after they are parsed.
func networkFlags(flags *pflag.FlagSet) func() (*source.Network, error) {
	var policy source.Policy
	flags.StringArrayVar(&policy.Allow, "allow", nil,
		"a host pattern or CIDR that sources may be at; repeatable; with none, any that is not denied")
	flags.StringArrayVar(&policy.Deny, "deny", nil, "a host pattern or CIDR that sources may not be at; repeatable")
	flags.StringVar(&policy.NoProxy, "no-proxy", "",
		"hosts to reach without the proxy in $JOBCACHE_PROXY, in the form of NO_PROXY")
	caFile := flags.String("ca-bundle", "", "a file of PEM certificates to trust beside the system's")
	return func() (network *source.Network, err error) {
		policy.Proxy = os.Getenv("JOBCACHE_PROXY") // This is not a flag, because it may hold a password.
		if *caFile != "" {
			if policy.CABundle, err = os.ReadFile(*caFile); err != nil {
				return nil, err
			}
		}
		if policy.ResolvConf, err = os.ReadFile("/etc/resolv.conf"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		return source.NewNetwork(policy)
	}
}
