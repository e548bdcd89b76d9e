package hdfs

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/colinmarc/hdfs/v2"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// Connect returns the library's own client, on the active NameNode, for a program that writes.
// It reads config as a source does.
// Its requests to a KMS pass no address guard, so it is not for the controller or the agent.
func Connect(ctx context.Context, config source.Config) (*hdfs.Client, error) {
	cluster, err := hadoop.NewCluster(config)
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, nameNode := range cluster.NameNodes() {
		client, err := connect(ctx, cluster, config.Network, nameNode)
		if err == nil {
			return client, nil
		}
		failures = append(failures, fmt.Errorf("the NameNode %s: %w", nameNode, err))
	}
	return nil, errors.Join(failures...)
}

func connect(
	ctx context.Context, cluster *hadoop.Cluster, network *source.Network, nameNode string,
) (client *hdfs.Client, err error) {
	options := clientOptions(cluster)
	options.Addresses = []string{nameNode}
	options.NamenodeDialFunc, options.DatanodeDialFunc = network.DialContext, network.DialContext
	if cluster.Kerberos != nil {
		host, _, _ := net.SplitHostPort(nameNode)
		service := cluster.Site.Get(principalProperty)
		options.KerberosClient, options.KerberosServicePrincipleName, err = cluster.Kerberos.Client(ctx, service, host)
		if err != nil {
			return nil, err
		}
	}
	if client, err = hdfs.NewClient(options); err != nil {
		return nil, err
	}
	if _, err = client.Stat("/"); err == nil { // A standby refuses this, but an observer does not.
		var observer bool
		if observer, err = isObserver(client); observer {
			err = hadoop.Observer(nameNode)
		}
	}
	if err != nil {
		_ = client.Close()
		return nil, err
	}
	return client, nil
}
