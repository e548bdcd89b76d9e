package hadoop

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// anonymousUser reads when the Secret names no user.
	anonymousUser = "nobody"
	maxNameNodes  = 16
)

// endpoints has, for each scheme, the property with a NameNode's address, and the default port.
var endpoints = map[string]struct{ property, port string }{
	"hdfs":     {"dfs.namenode.rpc-address", "8020"},
	"webhdfs":  {"dfs.namenode.http-address", "9870"},
	"swebhdfs": {"dfs.namenode.https-address", "9871"},
}

// Cluster is what an item's URI and Secret say about a cluster and its user.
type Cluster struct {
	Site Site
	// User is the name for simple authentication, and otherwise only for messages.
	User string
	// Kerberos is nil unless the Secret has a keytab.
	Kerberos *Kerberos
	// Token is the Secret's delegation token, if WebHDFS is to use it.
	Token string

	scheme    string
	nameNodes []string // sorted
	path      string   // absolute and clean
	// wantsDirectory is true if the URI ends in a slash.
	wantsDirectory bool
	excluded       func(dir string) bool
	// exclude has the item's exclude patterns alone.
	exclude pathfilter.Filter
	// pinned is true if a job has its version already, so that files written since do not concern it.
	pinned bool
	spill  *spill.Dir
}

// NewCluster reads config, and dials nothing.
func NewCluster(config source.Config) (*Cluster, error) {
	uri, secret := config.URI, config.Secret
	if uri.User != nil || uri.RawQuery != "" {
		return nil, fault.New(fault.InvalidSpec, "an HDFS URI takes no user and no query: "+
			"put HADOOP_USER_NAME or token in the item's Secret, write a ? in a name as %%3F, and a wildcard under include")
	}
	site, err := parseSite(secret)
	if err != nil {
		return nil, err
	}
	nameNodes, err := site.nameNodes(uri)
	if err != nil {
		return nil, err
	}
	cluster := &Cluster{
		Site: site, User: cmp.Or(secret.Text("HADOOP_USER_NAME"), anonymousUser),
		scheme: uri.Scheme, nameNodes: nameNodes,
		path: path.Clean("/" + uri.Path), wantsDirectory: strings.HasSuffix(uri.Path, "/"), excluded: config.Excluded,
		spill: config.Spill, pinned: config.Pinned != "",
	}
	if cluster.exclude, err = pathfilter.New(nil, config.Filter.Exclude); err != nil {
		return nil, err
	}
	switch {
	case secret.Bytes("keytab") != nil:
		if cluster.Kerberos, err = newKerberos(secret, config.Network); err != nil {
			return nil, err
		}
		cluster.User = cluster.Kerberos.principal()
	case secret.Text("token") != "" && uri.Scheme != "hdfs":
		cluster.Token, cluster.User = secret.Text("token"), "the token's owner"
	case secret.Text("principal") != "" || site.Is("hadoop.security.authentication", "kerberos"):
		return nil, NeedsKerberos()
	}
	return cluster, nil
}

// NeedsKerberos is the fault of a secure cluster that was offered no keytab.
func NeedsKerberos() error {
	return fault.New(fault.AccessDenied, "the cluster demands Kerberos: "+
		"put principal, keytab and krb5.conf in the item's Secret, or a delegation token as token with a webhdfs:// URI")
}

var errNoPermission = errors.New("no permission")

// Denied is the fault of a path that the user may not read.
func (c *Cluster) Denied(path string) error {
	return fault.New(fault.AccessDenied, "%s has %w to read %q: grant it there and on the directories above, "+
		"or put another HADOOP_USER_NAME or keytab in the item's Secret", c.User, errNoPermission, path)
}

// NameNodes returns the addresses that the URI stands for.
func (c *Cluster) NameNodes() []string { return slices.Clone(c.nameNodes) }

// origin has addresses in place of the name service's name, which each tenant's XML defines for itself.
func (c *Cluster) origin() string {
	return c.scheme + "://" + strings.Join(c.nameNodes, ",") + c.path
}

// nameNodes returns the addresses that uri stands for, sorted.
func (s Site) nameNodes(uri *url.URL) ([]string, error) {
	named := uri
	if uri.Host == "" {
		var err error
		named, err = url.Parse(cmp.Or(s.Get("fs.defaultFS"), s.Get("fs.default.name")))
		if err != nil || named.Host == "" || endpoints[strings.ToLower(named.Scheme)].port == "" {
			return nil, fault.New(fault.InvalidSpec, "the URI names no NameNode, "+
				"and no core-site.xml in the item's Secret sets fs.defaultFS to an hdfs:// address: "+
				"write the URI like %s://namenode:%s/path, or set spec.baseURI", uri.Scheme, endpoints[uri.Scheme].port)
		}
	}
	suffixes := s.memberSuffixes(named.Hostname())
	if len(suffixes) > maxNameNodes {
		return nil, fault.New(fault.InvalidSpec, "the name service %s has %d NameNodes and the limit is %d: "+
			"correct the Secret's hdfs-site.xml", named.Hostname(), len(suffixes), maxNameNodes)
	}
	var addresses []string
	for _, suffix := range suffixes {
		address, err := s.address(uri.Scheme, suffix, s.Get(endpoints["hdfs"].property+suffix))
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address)
	}
	switch {
	case len(addresses) > 0:
		slices.Sort(addresses)
		return slices.Compact(addresses), nil
	case strings.EqualFold(named.Scheme, uri.Scheme):
		return []string{joinAddress(named.Hostname(), cmp.Or(named.Port(), endpoints[uri.Scheme].port))}, nil
	}
	address, err := s.address(uri.Scheme, "", named.Host)
	return []string{address}, err
}

// memberSuffixes returns what follows an address property's name for each NameNode of a name service,
// and nothing if host is not one.
func (s Site) memberSuffixes(host string) []string {
	services := s.List("dfs.nameservices")
	at := slices.IndexFunc(services, func(name string) bool { return strings.EqualFold(name, host) })
	if at >= 0 && !slices.Contains(services, host) {
		host = services[at]
	}
	var suffixes []string
	for _, id := range s.List("dfs.ha.namenodes." + host) {
		suffixes = append(suffixes, "."+host+"."+id)
	}
	if len(suffixes) == 0 && slices.Contains(services, host) {
		return []string{"." + host}
	}
	return suffixes
}

// address reads a NameNode's address property. One that is unset or a wildcard takes the host of known,
// another address of that NameNode.
func (s Site) address(scheme, suffix, known string) (string, error) {
	property := endpoints[scheme].property + suffix
	parsed, err := url.Parse("//" + s.Get(property))
	if err != nil || parsed.Path != "" || parsed.User != nil {
		return "", fault.New(fault.InvalidSpec, "%s in the Secret's XML is not a host and port: "+
			"correct it, and define there each ${property} that it uses", property)
	}
	host := parsed.Hostname()
	if host == "" || net.ParseIP(host).IsUnspecified() {
		other, err := url.Parse("//" + known)
		if err != nil || other.Hostname() == "" {
			return "", fault.New(fault.InvalidSpec, "the Secret's hdfs-site.xml does not set %s: "+
				"add it to that file itself, as xi:include is not followed", property)
		}
		host = other.Hostname()
	}
	return joinAddress(host, cmp.Or(parsed.Port(), endpoints[scheme].port)), nil
}

func joinAddress(host, port string) string {
	return net.JoinHostPort(strings.ToLower(host), port)
}
