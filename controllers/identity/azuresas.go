package identity

import (
	"context"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/objects"
)

// clockSkew is how far Azure's clock may be behind ours. A signature starts that early, and lasts an hour in all, which
// is the limit that accounts commonly set.
const clockSkew = 5 * time.Minute

// What a shared access signature can be for. Only a hierarchical namespace has directories.
const forBlob, forVersion, forDirectory, forContainer = "b", "bv", "d", "c"

// delegationKey signs for an identity, with no more rights than that identity has.
type delegationKey struct {
	SignedOid, SignedTid, SignedStart, SignedExpiry, SignedService, SignedVersion string
	// Value is in base64.
	Value string
}

// delegationKey returns an empty key, and no error, if the identity has its role on a container and not on the account.
func (r *request) delegationKey(ctx context.Context, endpoint *url.URL, token lease[string]) (key lease[delegationKey], err error) {
	key.expires = time.Now().Add(min(lifetime-clockSkew, time.Until(token.expires))).Truncate(time.Second)
	err = r.post(ctx, call{
		url: endpoint.String() + "/?restype=service&comp=userdelegationkey", contentType: "application/xml",
		body: fmt.Sprintf(`<?xml version="1.0" encoding="utf-8"?><KeyInfo><Start>%s</Start><Expiry>%s</Expiry></KeyInfo>`,
			time.Now().Add(-clockSkew).UTC().Format(time.RFC3339), key.expires.UTC().Format(time.RFC3339)),
		bearer: token.value, unmarshal: xml.Unmarshal,
		sign: func(req *http.Request) *http.Request {
			req.Header.Set("X-Ms-Version", azure.APIVersion)
			req.Header.Set("X-Ms-Date", time.Now().UTC().Format(http.TimeFormat))
			return req
		},
	}, &key.value)
	if fault.ReasonOf(err) == fault.AccessDenied { // If the token is of no use either, the source will say why.
		err = nil
	}
	return key, err
}

// narrowestSAS returns the narrowest signature that the account accepts for an item, or "" if it accepts none.
func (r *request) narrowestSAS(ctx context.Context, endpoint *url.URL, at azure.Location, key delegationKey) (string, error) {
	if key.Value == "" {
		return "", nil
	}
	resources, target := []string{forBlob}, endpoint.String()+"/"+at.Container+"/"+s3utils.EncodePath(at.Key)+"?comp=metadata"
	switch {
	case at.VersionID != "":
		resources, target = []string{forVersion}, target+"&versionid="+url.QueryEscape(at.VersionID)
	case objects.IsDirectory(at.Key):
		resources, target = []string{forDirectory, forContainer}, endpoint.String()+"/"+at.Container+"?"+
			objects.EncodeQuery(url.Values{"restype": {"container"}, "comp": {"list"}, "maxresults": {"1"}, "prefix": {at.Key}})
	}
	for _, resource := range resources {
		sas := key.sign(at, resource)
		status, err := r.probe(ctx, target+"&"+sas, "")
		// If the item is missing, the source will say so.
		if err != nil || status == http.StatusOK || resource != forDirectory && status != http.StatusForbidden {
			return sas, err
		}
	}
	return "", nil
}

// sign returns a shared access signature that reads, and for a directory or a container also lists.
func (k delegationKey) sign(at azure.Location, resource string) string {
	path, permissions, depth := "/blob/"+at.Account+"/"+at.Container, "rl", ""
	switch resource {
	case forBlob, forVersion:
		path, permissions = path+"/"+at.Key, "r"
	case forDirectory:
		path, depth = strings.TrimSuffix(path+"/"+at.Key, "/"), strconv.Itoa(strings.Count(at.Key, "/"))
	}
	secret, _ := base64.StdEncoding.DecodeString(k.Value) // A malformed key makes a signature that Azure refuses.
	const unset = ""
	return objects.EncodeQuery(url.Values{
		"sv": {azure.APIVersion}, "sr": {resource}, "sdd": {depth}, "sp": {permissions}, "st": {k.SignedStart}, "se": {k.SignedExpiry},
		"skoid": {k.SignedOid}, "sktid": {k.SignedTid}, "skt": {k.SignedStart}, "ske": {k.SignedExpiry},
		"sks": {k.SignedService}, "skv": {k.SignedVersion},
		"sig": {azure.Sign(secret,
			permissions, k.SignedStart, k.SignedExpiry, path,
			k.SignedOid, k.SignedTid, k.SignedStart, k.SignedExpiry, k.SignedService, k.SignedVersion,
			unset, unset, unset, unset, unset, // two users, a correlation id, addresses and protocols
			azure.APIVersion, resource, at.VersionID,
			unset, unset, unset, unset, unset, unset, // an encryption scope, and five headers for the response
		)},
	})
}
