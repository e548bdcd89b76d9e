package azure

import (
	"net"
	"net/url"
	"regexp"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/objects"
)

// PublicSuffix follows an account's name in the host of its blobs, in Azure's public cloud.
const PublicSuffix = ".blob.core.windows.net"

var (
	// A name that starts with $ is one of Azure's own, such as $web.
	containerName = regexp.MustCompile(`^\$?[a-z0-9][-a-z0-9]{1,62}$`)
	accountName   = regexp.MustCompile(`^[a-z0-9]{3,24}$`)
)

// Location is what a URI names.
type Location struct {
	// Account and Host, the host of its blobs, are empty if the URI leaves them to the Secret.
	Account, Host string
	Container     string
	// Key is a blob's name, or a directory's prefix.
	Key string
	// VersionID is empty for the current version.
	VersionID string
	// SAS is the shared access signature in the URI's query, if it has one.
	SAS string
}

// Parse reads a URI of any of Azure's schemes, in one of three forms: //container@account.dfs.core.windows.net/path,
// //account.blob.core.windows.net/container/path, or //container/path.
func Parse(uri *url.URL) (Location, error) {
	at := Location{Host: strings.ToLower(uri.Host), Key: strings.TrimPrefix(uri.Path, "/")}
	switch {
	case uri.User != nil:
		at.Container = uri.User.Username()
		if !strings.Contains(at.Host, ".") {
			at.Host += PublicSuffix
		}
	case strings.Contains(at.Host, "."):
		at.Container, at.Key, _ = strings.Cut(at.Key, "/")
	default:
		at.Container, at.Host = at.Host, ""
	}
	at.Container = strings.ToLower(at.Container)
	at.Account, _, _ = strings.Cut(at.Host, ".")
	at.Host = strings.Replace(at.Host, ".dfs.", ".blob.", 1) // The Blob API also serves a hierarchical namespace.
	_, hasPassword := uri.User.Password()
	namesAccount := accountName.MatchString(at.Account) && net.ParseIP(uri.Hostname()) == nil
	if hasPassword || !containerName.MatchString(at.Container) || at.Host != "" && !namesAccount {
		return at, fault.New(fault.InvalidSpec, "the URI does not name a container and an account: write it like "+
			"abfss://container@account.dfs.core.windows.net/path or az://container/path, and put any other server in the Secret")
	}
	return at, at.parseQuery(uri.RawQuery)
}

func (l *Location) parseQuery(query string) error {
	var others []string
	for pair := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(name, "versionid") {
			l.VersionID, _ = url.PathUnescape(value)
		} else if pair != "" {
			others = append(others, pair)
		}
	}
	l.SAS = strings.Join(others, "&")
	hasVersion := strings.Contains(strings.ToLower(query), "versionid=")
	if l.SAS != "" && !isSAS(l.SAS) || hasVersion && (!versionID.MatchString(l.VersionID) || objects.IsDirectory(l.Key)) {
		return fault.New(fault.InvalidSpec, "the query of an Azure URI can hold only a shared access signature, "+
			"and one blob's versionid=ID: write a ? in a name as %%3F, and a wildcard under include")
	}
	return nil
}

// versionID matches a time such as 2026-01-02T03:04:05.6789012Z.
var versionID = regexp.MustCompile(`^[-0-9T:.]{19,40}Z$`)

func isSAS(query string) bool { return strings.Contains("&"+query, "&sig=") }

// Immutable reports whether a URI names a version id.
func Immutable(uri *url.URL) bool {
	at, err := Parse(uri)
	return err == nil && at.VersionID != ""
}

// Name is an item's default name: the last element of its path, or else its container.
func Name(uri *url.URL) string {
	at, _ := Parse(uri) // An invalid URI is refused elsewhere.
	whole := strings.TrimRight(at.Container+"/"+at.Key, "/")
	return whole[strings.LastIndex(whole, "/")+1:]
}
