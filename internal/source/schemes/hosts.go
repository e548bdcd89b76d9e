package schemes

import (
	"net"
	"net/url"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/internal/source/hadoop"
	"github.com/jobcache/jobcache/internal/source/hf"
	"github.com/jobcache/jobcache/internal/source/s3"
)

// Hosts returns the servers that a URI and its Secret name, without dialling any. base completes a URI with no scheme.
// It returns none if the URI or the Secret is malformed, and cannot know where a server will redirect a client.
func Hosts(raw, base string, secret source.Secret) []string {
	uri, _, err := source.ParseURI(raw, base)
	if err != nil {
		return nil
	}
	if hosts := known[uri.Scheme].hosts; hosts != nil {
		return hosts(uri, secret)
	}
	return []string{uri.Hostname()}
}

// s3Hosts returns none for AWS itself, whose host depends on the bucket's region.
func s3Hosts(uri *url.URL, secret source.Secret) []string {
	account, err := s3.AccountOf(secret, uri.Host)
	if err != nil || account.Endpoint == nil {
		return nil
	}
	return []string{account.Endpoint.Hostname()}
}

func hubHosts(_ *url.URL, secret source.Secret) []string { return hostOf(hf.Endpoint(secret)) }

func gcsHosts(_ *url.URL, secret source.Secret) []string { return hostOf(gcs.Endpoint(secret)) }

func azureHosts(uri *url.URL, secret source.Secret) []string {
	at, err := azure.Parse(uri)
	if err != nil {
		return nil
	}
	return hostOf(azure.Endpoint(at, secret))
}

func hostOf(endpoint *url.URL, err error) []string {
	if err != nil {
		return nil
	}
	return []string{endpoint.Hostname()}
}

func nameNodeHosts(uri *url.URL, secret source.Secret) []string {
	cluster, err := hadoop.NewCluster(source.Config{URI: uri, Secret: secret})
	if err != nil {
		return nil
	}
	var hosts []string
	for _, address := range cluster.NameNodes() {
		host, _, _ := net.SplitHostPort(address)
		hosts = append(hosts, host)
	}
	return hosts
}
