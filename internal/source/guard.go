package source

import (
	"fmt"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/idna"

	"github.com/jobcache/jobcache/internal/fault"
)

var (
	hostPattern = regexp.MustCompile(`^[a-z0-9_*-]+(\.[a-z0-9_*-]+)*$`)
	// addressLike matches 127.1, 0x7f000001 and 10.0.*.*, which are neither names nor well-formed addresses.
	addressLike = regexp.MustCompile(`^(\*\.)*(\d+|0x[0-9a-f]*)(\.(\d+|0x[0-9a-f]*|\*))*$`)
)

// rules is one list of host patterns and address ranges.
type rules struct {
	names    []string
	prefixes []netip.Prefix
}

func parseRules(value string, patterns []string) (rules, error) {
	var parsed rules
	for _, pattern := range patterns {
		text := strings.TrimSpace(pattern)
		name := canonicalName(text)
		if prefix, ok := parsePrefix(text); ok {
			parsed.prefixes = append(parsed.prefixes, prefix)
		} else if hostPattern.MatchString(name) && !addressLike.MatchString(name) {
			parsed.names = append(parsed.names, name)
		} else {
			return rules{}, fmt.Errorf("%s: %q is not a host pattern, an IP address or a CIDR: "+
				"write it like *.example.org or 10.0.0.0/8, with no scheme or port", value, pattern)
		}
	}
	return parsed, nil
}

func parsePrefix(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		addr = canonicalAddr(addr)
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return netip.Prefix{}, false
	}
	const mappedBits = 96
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	return prefix, true
}

func (r rules) empty() bool { return len(r.names)+len(r.prefixes) == 0 }

// specific leaves out the rules that match every host, such as * and 0.0.0.0/0.
func (r rules) specific() rules {
	return rules{
		names:    slices.DeleteFunc(slices.Clone(r.names), func(name string) bool { return strings.Trim(name, "*.") == "" }),
		prefixes: slices.DeleteFunc(slices.Clone(r.prefixes), func(prefix netip.Prefix) bool { return prefix.Bits() == 0 }),
	}
}

func (r rules) hasName(name string) bool {
	return slices.ContainsFunc(r.names, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // parseRules admits no pattern that can fail.
		return matched
	})
}

func (r rules) hasAddr(addr netip.Addr) bool {
	addr = canonicalAddr(addr)
	return slices.ContainsFunc(r.prefixes, func(prefix netip.Prefix) bool {
		return prefix.Contains(addr) || prefix.Contains(effectiveAddr(addr))
	})
}

// canonicalAddr removes an IPv6 zone and an IPv4-in-IPv6 mapping, with which no prefix would match.
func canonicalAddr(addr netip.Addr) netip.Addr { return addr.WithZone("").Unmap() }

// effectiveAddr is where the kernel sends a connection to addr.
func effectiveAddr(addr netip.Addr) netip.Addr {
	switch addr {
	case netip.IPv4Unspecified():
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case netip.IPv6Unspecified():
		return netip.IPv6Loopback()
	}
	return addr
}

// canonicalName returns a host's name in the form that net/http dials: ASCII, in lower case, with no final dot.
func canonicalName(host string) string {
	if ascii, err := idna.Lookup.ToASCII(host); err == nil {
		host = ascii
	} else if ascii, err := idna.ToASCII(strings.ToLower(host)); err == nil {
		host = ascii // Lookup refuses * and _.
	}
	return strings.TrimSuffix(host, ".")
}

// guard decides which hosts a source may reach.
type guard struct{ allow, deny rules }

// checkName applies the rules that need no DNS lookup.
func (g guard) checkName(host string) error {
	name := canonicalName(host)
	if addr, err := netip.ParseAddr(name); err == nil {
		return g.checkAddr(host, addr)
	}
	switch {
	case name == "" || addressLike.MatchString(name):
		return fault.New(fault.InvalidSpec, "%q is neither a host name nor an IP address: correct the URI", host)
	case g.deny.hasName(name):
		return deniedError(host)
	case len(g.allow.prefixes) == 0:
		return g.checkUnresolved(host)
	}
	return nil
}

// checkUnresolved checks a host whose address is not known.
func (g guard) checkUnresolved(host string) error {
	if g.allow.empty() || g.allow.hasName(canonicalName(host)) {
		return nil
	}
	return notAllowedError(host)
}

// checkAddr checks one address of host.
func (g guard) checkAddr(host string, addr netip.Addr) error {
	name, shown := canonicalName(host), hostAndAddr(host, addr)
	switch {
	case g.deny.hasName(name) || g.deny.hasAddr(addr):
		return deniedError(shown)
	case g.allow.empty() || g.allow.hasName(name) || g.allow.hasAddr(addr):
		return nil
	}
	return notAllowedError(shown)
}

func hostAndAddr(host string, addr netip.Addr) string {
	if host == addr.String() {
		return host
	}
	return fmt.Sprintf("%s (%s)", host, addr)
}

func deniedError(host string) error {
	return fault.New(fault.AddressDenied, "%s is denied by the chart's sources.deny: "+
		"use another host, or ask the cluster's administrator to change that value", host)
}

func notAllowedError(host string) error {
	return fault.New(fault.AddressDenied,
		"%s is not in the chart's sources.allow: use another host, or ask the cluster's administrator to add it", host)
}
