// Package hadoop has what hdfs:// and webhdfs:// share: the user's configuration and identity, the choice of a
// NameNode, and how files are pinned, listed and found to be public. Packages hdfs and webhdfs each add a Protocol.
package hadoop

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

// Protocol is one way to talk to a cluster. It is safe for concurrent use, and its errors are faults.
// A NameNode that is dead or standby is fault.SourceUnavailable.
type Protocol interface {
	Stat(ctx context.Context, nameNode, path string) (Status, error)
	// IsObserver reports whether a NameNode that answers reads says that it is not the active one.
	IsObserver(ctx context.Context, nameNode string) (bool, error)
	// IsOpen reports whether a writer has a file open, or has changed its size from the one given.
	IsOpen(ctx context.Context, nameNode, path string, size int64) (bool, error)
	// List calls visit for each child of dir, and holds only a batch of them at a time.
	List(ctx context.Context, nameNode, dir string, visit func(Status) error) error
	// CheckRead fails unless the user may read the file's bytes.
	CheckRead(ctx context.Context, nameNode, path string, file Status) error
	// Open reads a range of a file, if accept passes its status. The reader may go on past the range.
	Open(ctx context.Context, nameNode, path string, offset, length int64, accept func(Status) error) (io.ReadCloser, error)
	Close() error
}

// Status is what a NameNode says of a file or directory.
type Status struct {
	// Name is set in a listing only.
	Name string
	// Mode has the permission bits, and fs.ModeDir or fs.ModeSymlink.
	Mode         fs.FileMode
	Owner, Group string
	Size         int64
	// ModTime is in Unix milliseconds.
	ModTime int64
	FileID  uint64
	// BlockSize is the length of each of the file's blocks but the last.
	BlockSize int64
	// Writer is WriterUnknown unless the answer tells, as a listing over hdfs:// does.
	Writer Writer

	HasACL, Encrypted bool
	// Unsupported is why the protocol cannot read this file, if it cannot.
	Unsupported error
}

// Writer says whether a file is open for writing. The length of one that is may be less than has been written.
type Writer int

// The states of a file's writer.
const (
	WriterUnknown Writer = iota
	WriterOpen
	WriterClosed
)

// version includes the file id, as a file can be replaced by one with the same time and length.
func (s Status) version() string {
	return fmt.Sprintf("%d-%d-%d", s.ModTime, s.Size, s.FileID)
}

// grantsOthers reports whether everyone has these permission bits. An encrypted file is never public.
func (s Status) grantsOthers(bits fs.FileMode) bool {
	return s.Mode&bits == bits && !s.Encrypted
}

// Missing is the fault of a path that does not exist.
func Missing(path string) error {
	return fault.New(fault.NotFound, "%q does not exist on the cluster: check the URI", path)
}

// Standby is the fault of a NameNode that is not the active one.
func Standby(nameNode string) error {
	return fault.New(fault.SourceUnavailable, "the NameNode %s is standby: "+
		"name the name service in the URI, with its hdfs-site.xml in the Secret, or wait for a failover to end", nameNode)
}

// Observer is the fault of a NameNode that answers reads, but from a state that may be out of date.
func Observer(nameNode string) error {
	return fault.New(fault.SourceUnavailable, "the NameNode %s is an observer, whose answers may be out of date: "+
		"wait for another to become active, and check that the Secret's hdfs-site.xml lists them all", nameNode)
}

// Quote returns the first line of a server's message, without the stack trace that follows.
func Quote(message string) string {
	first, _, _ := strings.Cut(strings.TrimSpace(message), "\n")
	return fmt.Sprintf("%.300q", first)
}

// Recover is deferred around a library that trusts its input, to turn a panic into *err.
// The panic's value stays out of the message, as it could hold a credential.
func Recover(err *error, reason fault.Reason, message string) {
	if recover() != nil {
		*err = fault.New(reason, "%s", message)
	}
}
