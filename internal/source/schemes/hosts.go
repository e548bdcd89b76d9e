package schemes

import (
	"net"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
	"github.com/jobcache/jobcache/internal/source/hf"
	"github.com/jobcache/jobcache/internal/source/s3"
)

// Hosts returns the servers that a URI and its Secret name, without dialling any. base completes the URI.
// It leaves out what is malformed, and where those servers may send a client next.
func Hosts(raw, base string, secret source.Secret) (hosts []string) {
	uri, _, err := source.ParseURI(raw, base)
	if err != nil {
		return nil
	}
	switch uri.Scheme {
	case "s3", "s3a":
		if account, err := s3.AccountOf(secret); err == nil && account.Endpoint != nil {
			hosts = append(hosts, account.Endpoint.Hostname())
		}
	case "hf":
		if endpoint, err := hf.Endpoint(secret); err == nil {
			hosts = append(hosts, endpoint.Hostname())
		}
	case "hdfs", "webhdfs", "swebhdfs":
		if cluster, err := hadoop.NewCluster(source.Config{URI: uri, Secret: secret}); err == nil {
			for _, address := range cluster.NameNodes() {
				host, _, _ := net.SplitHostPort(address)
				hosts = append(hosts, host)
			}
		}
	default:
		hosts = append(hosts, uri.Hostname())
	}
	return hosts
}
