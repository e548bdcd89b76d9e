package azure

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

var errNotAzure = fault.New(fault.InvalidSpec,
	"the server does not answer as Azure Blob Storage does: check the URI's host, the Secret's endpoint, and any proxy")

const (
	archivedRemedy = "it is in the archive tier, so rehydrate it with az storage blob set-tier, " +
		"or leave it out of a directory with exclude"
	anonymousRemedy = "the request was anonymous, so check the URI, or give the item a serviceAccountName or a secretRef"
)

// deniedRemedies has the error codes that mean fault.AccessDenied, whatever their status.
var deniedRemedies = map[string]string{
	"AuthenticationFailed": "check the account key, or that the signature is whole, is for this path and has not expired; " +
		"check the node's clock too",
	"InvalidAuthenticationInfo": "check the credentials, and that an identity is of the storage account's tenant",
	"AuthorizationFailure":      "let the cluster's addresses through the storage account's firewall, and check the credentials",
	"AuthorizationPermissionMismatch": "give the identity the role Storage Blob Data Reader, " +
		"or the signature the permissions to read and to list",
	"AuthorizationResourceTypeMismatch":   "allow the signature the resource types Container and Object",
	"AuthorizationSourceIPMismatch":       "allow the signature the addresses of the nodes and of the controller",
	"KeyBasedAuthenticationNotPermitted":  "the account forbids keys, so use a serviceAccountName or a service principal",
	"PublicAccessNotPermitted":            anonymousRemedy,
	"NoAuthenticationInformation":         anonymousRemedy,
	"BlobArchived":                        archivedRemedy,
	"BlobBeingRehydrated":                 "wait until it has left the archive tier",
	"BlobUsesCustomerSpecifiedEncryption": "customer-provided keys are not supported, so encrypt it with a key in Key Vault",
}

var errorCode = regexp.MustCompile(`^[A-Za-z0-9]{1,64}$`)

// explain reads the failed response to a request for key, or for a listing if key is empty.
func (c *container) explain(resp *http.Response, key, token string) error {
	var body struct{ Code, Message string }
	_ = xml.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&body) // The response to a HEAD has only the header.
	code := cmp.Or(resp.Header.Get("X-Ms-Error-Code"), body.Code)
	if !errorCode.MatchString(code) {
		code = http.StatusText(resp.StatusCode)
	}
	subject := fmt.Sprintf("the container %q", c.Container)
	if key != "" {
		subject = fmt.Sprintf("%.300q in %s", key, subject)
	}
	general, anonymous := source.StatusFault(resp), c.sharedKey == nil && c.sas == "" && c.tokens == nil
	reason, remedy := general.Reason, deniedRemedies[code]
	switch {
	case anonymous && (reason == fault.AccessDenied || code == "ResourceNotFound"): // That hides a private container.
		reason, remedy = fault.AccessDenied, anonymousRemedy
	case remedy != "":
		reason = fault.AccessDenied
	case reason == fault.SourceChanged:
		return source.Changed("%s has been overwritten", subject)
	case reason == fault.NotFound:
		remedy = "check the URI, letter case included"
	default:
		// The later lines have the request's id and time, which would make every failure look like a new one.
		said, _, _ := strings.Cut(body.Message, "\n")
		signature, _ := url.ParseQuery(c.sas)
		return source.WithServerMessage(general, code+" "+said, token, signature.Get("sig"), url.QueryEscape(signature.Get("sig")))
	}
	return fault.New(reason, "%s answered %d %s for %s: %s", resp.Request.URL.Host, resp.StatusCode, code, subject, remedy)
}
