package source

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

// tlsFault explains a failed TLS handshake. It returns nil for any other error.
func tlsFault(server string, err error) error {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	_, wrongName := errors.AsType[x509.HostnameError](err)
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	// crypto/tls does not export the type of a server's alert.
	says := func(text string) bool { return strings.Contains(err.Error(), text) }

	var message string
	switch {
	case wrongName:
		message = "the certificate of %s is for another name (%w): " +
			"reach the server by a name that it lists, or give it a certificate for this one"
	case isInvalid && invalid.Reason == x509.Expired:
		message = "the certificate of %s is not valid now (%w): renew it, or correct the node's clock if that time is wrong"
	case isInvalid:
		message = "the certificate of %s is not valid (%w): give the server a new one"
	case unverified:
		message = "the certificate of %s is not trusted (%w): " +
			"if a private CA signed it, put the CA in the Secret's ca.crt or the chart's sources.caBundle"
	case notTLS, errors.Is(err, http.ErrSchemeMismatch):
		message = "%s does not speak TLS (%w): name the server's TLS port, or use the scheme without TLS"
	case says(`malformed HTTP response "\x15\x03`):
		message = "%s speaks only TLS (%w): use the scheme with TLS, or name the server's plain port"
	case says("tls: certificate required"), says("remote error: tls: bad certificate"):
		message = "%s demands a client certificate (%w), which jobcache cannot present: use an address that needs none"
	case says("tls: protocol version not supported"), says("tls: server selected unsupported protocol version"):
		message = "%s offers no safe version of TLS (%w): turn on TLS 1.2 or later there"
	case says("remote error: tls: "):
		message = "%s refused the TLS handshake (%w): its log should say why"
	default:
		return nil
	}
	return fault.New(fault.SourceUnavailable, message, server, redactedError{err})
}
