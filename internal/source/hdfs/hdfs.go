// Package hdfs reads hdfs:// URIs over Hadoop's own protocols.
package hdfs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/colinmarc/hdfs/v2"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

const (
	principalProperty  = "dfs.namenode.kerberos.principal"
	protectionProperty = "dfs.data.transfer.protection"
)

// protocol is a hadoop.Protocol on a pool of NameNode connections.
type protocol struct {
	cluster *hadoop.Cluster
	network *source.Network
	kms     *http.Client
	options hdfs.ClientOptions
	pool    *pool
}

// New returns the source of an hdfs:// URI. It dials nothing yet.
func New(config source.Config) (source.Source, error) {
	cluster, err := hadoop.NewCluster(config)
	if err != nil {
		return nil, err
	}
	if cluster.Kerberos != nil && cluster.Site.Get(principalProperty) == "" {
		return nil, fault.New(fault.InvalidSpec,
			"the Secret has a keytab, but does not set %s: add the cluster's hdfs-site.xml to it", principalProperty)
	}
	kms, err := cluster.HTTPClient(config)
	if err != nil {
		return nil, err
	}
	p := &protocol{cluster: cluster, network: config.Network, kms: kms, options: clientOptions(cluster), pool: newPool()}
	return hadoop.NewSource(cluster, p), nil
}

func clientOptions(cluster *hadoop.Cluster) hdfs.ClientOptions {
	site := cluster.Site
	options := hdfs.ClientOptions{
		User:                 cluster.User,
		UseDatanodeHostname:  site.Is("dfs.client.use.datanode.hostname", "true"),
		NamenodeReadTimeout:  responseTimeout,
		NamenodeWriteTimeout: responseTimeout,
	}
	switch levels := site.List(protectionProperty); {
	case site.Is("dfs.encrypt.data.transfer", "true"):
		options.DataTransferProtection = hdfs.DataTransferProtectionPrivacy
	case len(levels) > 0 && cluster.Kerberos != nil:
		for i, level := range levels {
			levels[i] = strings.ToLower(level)
		}
		// The library takes the least that it may accept, and the names sort by strength.
		options.DataTransferProtection = slices.Min(levels)
		options.SkipSaslForPrivilegedDatanodePorts = true
	}
	return options
}

func (p *protocol) Stat(ctx context.Context, nameNode, path string) (status hadoop.Status, err error) {
	err = p.call(ctx, nameNode, path, nil, func(client *hdfs.Client) error {
		info, err := client.Stat(path)
		if err == nil {
			status = statusOf(info)
		}
		return err
	})
	return status, err
}

func (p *protocol) IsObserver(ctx context.Context, nameNode string) (observer bool, err error) {
	err = p.call(ctx, nameNode, "/", nil, func(client *hdfs.Client) error {
		observer, err = isObserver(client)
		return err
	})
	return observer, err
}

// IsOpen lists the file itself, which gives its status and its writer at one moment.
func (p *protocol) IsOpen(ctx context.Context, nameNode, path string, size int64) (open bool, err error) {
	err = p.List(ctx, nameNode, path, func(now hadoop.Status) error {
		open = now.Writer == hadoop.WriterOpen || now.Size != size
		return nil
	})
	return open, err
}

func (p *protocol) List(ctx context.Context, nameNode, dir string, visit func(hadoop.Status) error) error {
	return p.call(ctx, nameNode, dir, nil, func(client *hdfs.Client) error {
		for after := ""; ; {
			batch, more, err := listBatch(client, dir, after)
			if err != nil {
				return err
			}
			for _, child := range batch {
				if err := visit(statusFrom(child, path.Join(dir, string(child.GetPath())))); err != nil {
					return err
				}
			}
			if !more {
				return nil
			}
			if len(batch) == 0 || string(batch[len(batch)-1].GetPath()) == after {
				return fault.New(fault.SourceUnavailable,
					"the NameNode %s does not get past %q in the listing of %q: check its log", nameNode, after, dir)
			}
			after = string(batch[len(batch)-1].GetPath())
		}
	})
}

// CheckRead asks for the file's key, if it has one, and for its blocks' locations.
func (p *protocol) CheckRead(ctx context.Context, nameNode, path string, _ hadoop.Status) error {
	reader, err := p.Open(ctx, nameNode, path, 0, 0, func(hadoop.Status) error { return nil })
	if err != nil {
		return err
	}
	return reader.Close()
}

func (p *protocol) Open(
	ctx context.Context, nameNode, path string, offset, length int64, accept func(hadoop.Status) error,
) (io.ReadCloser, error) {
	reader := newReader(ctx, p.network, path)
	err := p.call(ctx, nameNode, path, reader.dial, func(client *hdfs.Client) (err error) {
		if reader.file, err = client.Open(path); err != nil {
			return err
		}
		if err := accept(statusOf(reader.file.Stat())); err != nil {
			return err
		}
		// The library locates the blocks from the start to this length, at the first read.
		end := uint64(offset + length)
		reader.file.Stat().Sys().(*hdfs.FileStatus).Length = &end
		_, err = reader.file.Read(nil)
		if err != nil && err != io.EOF { //nolint:errorlint // Only a bare EOF is the file's end.
			return err
		}
		truncateBlocks(reader.file, end)
		_, err = reader.file.Seek(offset, io.SeekStart)
		return err
	})
	if err != nil {
		_ = reader.Close()
		return nil, err
	}
	return reader, nil
}

func (p *protocol) Close() error {
	p.pool.close()
	p.kms.CloseIdleConnections()
	return nil
}

// Hadoop 3 reports these in a status's flags, and Hadoop 2 above its permission bits.
const (
	aclFlag, aclBit             = 1, 1 << 12
	encryptedFlag, encryptedBit = 2, 1 << 13
)

func statusOf(info os.FileInfo) hadoop.Status {
	return statusFrom(info.Sys().(*hdfs.FileStatus), info.Name())
}

// fileTypes has the modes of Hadoop's IS_DIR and IS_SYMLINK.
var fileTypes = map[int32]fs.FileMode{1: fs.ModeDir, 3: fs.ModeSymlink}

// statusFrom takes the file's name for messages.
func statusFrom(raw *hdfs.FileStatus, name string) hadoop.Status {
	flags, bits := raw.GetFlags(), raw.GetPermission().GetPerm()
	status := hadoop.Status{
		Name: string(raw.GetPath()), Mode: fileTypes[int32(raw.GetFileType())] | fs.FileMode(bits).Perm(),
		Owner: raw.GetOwner(), Group: raw.GetGroup(),
		Size: int64(raw.GetLength()), ModTime: int64(raw.GetModificationTime()), FileID: raw.GetFileId(),
		BlockSize: int64(raw.GetBlocksize()),
		HasACL:    flags&aclFlag != 0 || bits&aclBit != 0,
		Encrypted: flags&encryptedFlag != 0 || bits&encryptedBit != 0 || raw.GetFileEncryptionInfo() != nil,
	}
	if blocks := raw.GetLocations(); blocks.GetUnderConstruction() {
		status.Writer = hadoop.WriterOpen
	} else if blocks != nil {
		status.Writer = hadoop.WriterClosed
	}
	if raw.GetEcPolicy() != nil && status.Size > 0 {
		status.Unsupported = fault.New(fault.InvalidSpec,
			"%q is stored with erasure coding, which cannot be read over hdfs://: use a webhdfs:// URI", name)
	}
	return status
}

// explain turns the library's error into a fault. The caller has already dealt with a broken connection.
func (p *protocol) explain(err error, nameNode, path string) error {
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return known
	}
	remote, _ := errors.AsType[remoteError](err)
	is := func(exception string) bool { return remote != nil && strings.HasSuffix(remote.Exception(), exception) }
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		err = failed.Err
	}
	// Where the library formats an error, its text is all that is left of it.
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	switch {
	case errors.Is(err, os.ErrNotExist), is(".FileNotFoundException"), is(".ParentNotDirectoryException"):
		return hadoop.Missing(path)
	case errors.Is(err, os.ErrPermission), is("AccessControlException"):
		return p.cluster.Denied(path)
	case errors.Is(err, os.ErrInvalid), is(".InvalidPathException"), is(".HadoopIllegalArgumentException"):
		return fault.New(fault.InvalidSpec, "%q is not a valid HDFS path: correct the URI", path)
	case says("StandbyException"):
		return hadoop.Standby(nameNode)
	case is(".ObserverRetryOnActiveException"):
		return hadoop.Observer(nameNode)
	case says("unexpected SASL state: SUCCESS"), says("kerberos authentication not supported"):
		return fault.New(fault.AccessDenied,
			"the NameNode %s does not use Kerberos: remove keytab and principal from the item's Secret", nameNode)
	case says("SASL handshake"), is(".AuthorizationException"):
		return fault.New(fault.AccessDenied, "the NameNode %s refused %s (%w): "+
			"check %s in the Secret's hdfs-site.xml, and the cluster's rules for that user",
			nameNode, p.cluster.User, err, principalProperty)
	case says("kms: "), says("KMS address"):
		return fault.New(fault.AccessDenied, "cannot get the key of the encrypted file %q (%.300s): "+
			"let %s decrypt it in the KMS, or use a webhdfs:// URI", path, err.Error(), p.cluster.User)
	case remote != nil:
		return fault.New(fault.SourceUnavailable, "the NameNode %s answered %.100s for %q: %s",
			nameNode, remote.Exception(), path, hadoop.Quote(remote.Message()))
	}
	return fault.New(fault.SourceUnavailable, "the call to the NameNode %s failed (%w): its log may say why", nameNode, err)
}

// remoteError is an exception that a NameNode sent.
type remoteError interface {
	error
	hdfs.Error
}
