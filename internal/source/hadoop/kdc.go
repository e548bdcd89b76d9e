package hadoop

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jcmturner/gokrb5/v8/crypto"
	"github.com/jcmturner/gokrb5/v8/iana/errorcode"
	"github.com/jcmturner/gokrb5/v8/iana/keyusage"
	"github.com/jcmturner/gokrb5/v8/iana/patype"
	"github.com/jcmturner/gokrb5/v8/messages"
	"github.com/jcmturner/gokrb5/v8/types"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// kdcTimeout leaves time, within searchTimeout, for a realm's next KDC.
	kdcTimeout       = 3 * time.Second
	maxResponseBytes = 1 << 20
)

// login gets a ticket-granting ticket.
func (k *Kerberos) login(ctx context.Context) (ticket, error) {
	request, err := messages.NewASReqForTGT(k.user.Realm(), k.config, k.user.CName())
	if err != nil {
		return ticket{}, k.loginError(err)
	}
	response, err := k.sendToKDC(ctx, k.user.Realm(), &request)
	challenge, ok := errors.AsType[messages.KRBError](err)
	if ok && challenge.ErrorCode == errorcode.KDC_ERR_PREAUTH_REQUIRED {
		if request.PAData, err = k.preauthenticate(challenge); err == nil {
			response, err = k.sendToKDC(ctx, k.user.Realm(), &request)
		}
	}
	if err != nil {
		return ticket{}, k.loginError(err)
	}
	var reply messages.ASRep
	if err := reply.Unmarshal(response); err != nil {
		return ticket{}, k.loginError(err)
	}
	reply.EncPart.KVNO = 0 // As with kinit, the newest key is tried whatever its number, which ktutil makes up.
	if ok, err := reply.Verify(k.config, k.user, request); !ok {
		return ticket{}, k.loginError(err)
	}
	return ticket{reply.Ticket, reply.DecryptedEncPart.Key, reply.DecryptedEncPart.EndTime}, nil
}

// preauthenticate encrypts the time with the first key that the KDC offers to take.
func (k *Kerberos) preauthenticate(challenge messages.KRBError) (types.PADataSequence, error) {
	var offers types.PADataSequence
	if err := offers.Unmarshal(challenge.EData); err != nil {
		return nil, err
	}
	var ciphers []int32
	for _, offer := range offers {
		accepted, _ := offer.GetETypeInfo2() // Offers of other kinds have none.
		for _, entry := range accepted {
			ciphers = append(ciphers, entry.EType)
		}
	}
	for _, cipher := range slices.Concat(ciphers, k.config.LibDefaults.DefaultTktEnctypeIDs) {
		key, version, err := k.user.Keytab().GetEncryptionKey(k.user.CName(), k.user.Realm(), 0, cipher)
		if err != nil {
			continue
		}
		now, err := types.GetPAEncTSEncAsnMarshalled()
		if err != nil {
			return nil, err
		}
		encrypted, err := crypto.GetEncryptedData(now, key, keyusage.AS_REQ_PA_ENC_TIMESTAMP, version)
		if err != nil {
			return nil, err
		}
		proof, err := encrypted.Marshal()
		return types.PADataSequence{{PADataType: patype.PA_ENC_TIMESTAMP, PADataValue: proof}}, err
	}
	return nil, errors.New("the keytab has no key in a supported cipher")
}

// requestTicket asks realm for a ticket to service. The answer may be a referral.
func (k *Kerberos) requestTicket(
	ctx context.Context, realm string, tgt ticket, service types.PrincipalName,
) (ticket, error) {
	request, err := messages.NewTGSReq(k.user.CName(), realm, k.config, tgt.Ticket, tgt.key, service, false)
	if err != nil {
		return ticket{}, k.loginError(err)
	}
	response, err := k.sendToKDC(ctx, realm, &request)
	refusal, ok := errors.AsType[messages.KRBError](err)
	if ok && refusal.ErrorCode == errorcode.KDC_ERR_S_PRINCIPAL_UNKNOWN {
		return ticket{}, fault.New(fault.AccessDenied, "the KDC of %s knows no service %s: "+
			"name the server by the host name in its principal, "+
			"and check dfs.namenode.kerberos.principal and [domain_realm] in the Secret", realm, service.PrincipalNameString())
	}
	if err != nil {
		return ticket{}, k.loginError(err)
	}
	var reply messages.TGSRep
	if err := reply.Unmarshal(response); err != nil {
		return ticket{}, k.loginError(err)
	}
	if err := reply.DecryptEncPart(tgt.key); err != nil {
		return ticket{}, k.loginError(err)
	}
	if ok, err := reply.Verify(k.config, request); !ok {
		return ticket{}, k.loginError(err)
	}
	return ticket{reply.Ticket, reply.DecryptedEncPart.Key, reply.DecryptedEncPart.EndTime}, nil
}

var remedyByCode = map[int32]string{
	errorcode.KRB_AP_ERR_SKEW: "correct the clock of the node or of the KDC",
	errorcode.KDC_ERR_C_PRINCIPAL_UNKNOWN: "check the Secret's principal and keytab, " +
		"and that the kdc in its krb5.conf is that realm's",
	errorcode.KDC_ERR_CLIENT_REVOKED: "have the realm's administrator unlock the account",
	errorcode.KDC_ERR_KEY_EXPIRED:    "renew the account's key, and put the new keytab in the Secret",
}

func (k *Kerberos) loginError(err error) error {
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return known
	}
	remedy := "check that the Secret's keytab is current and works with kinit -kt, and that the clocks agree"
	if refusal, ok := errors.AsType[messages.KRBError](err); ok {
		remedy = cmp.Or(remedyByCode[refusal.ErrorCode], remedy)
	}
	return fault.New(fault.AccessDenied, "Kerberos refused %s (%.300s): %s", k.principal(), err.Error(), remedy)
}

// sendToKDC returns the answer of the realm's first KDC that gives one. A refusal is a messages.KRBError.
func (k *Kerberos) sendToKDC(
	ctx context.Context, realm string, request interface{ Marshal() ([]byte, error) },
) ([]byte, error) {
	encoded, err := request.Marshal()
	if err != nil {
		return nil, err
	}
	addresses, err := k.kdcs(ctx, realm)
	if err != nil {
		return nil, err
	}
	var failure error
	for i, address := range addresses {
		response, err := k.exchange(ctx, address, encoded)
		if err != nil {
			if failure == nil || fault.ReasonOf(failure) == fault.AddressDenied {
				failure = kdcFault(address, err)
			}
			continue
		}
		addresses[0], addresses[i] = addresses[i], addresses[0] // Next time, a dead one is not waited for.
		var refusal messages.KRBError
		switch {
		case refusal.Unmarshal(response) != nil:
			return response, nil //nolint:nilerr // It is not an error message.
		case refusal.ErrorCode != errorcode.KDC_ERR_SVC_UNAVAILABLE:
			return nil, refusal
		}
		failure = kdcFault(address, refusal)
	}
	return nil, failure
}

func kdcFault(address string, err error) error {
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return fault.New(known.Reason, "cannot use the KDC: %w", known)
	}
	return fault.New(fault.SourceUnavailable,
		"cannot reach the KDC %s over TCP (%w): check the kdc in the Secret's krb5.conf, and that it is up", address, err)
}

// kdcs returns a realm's KDCs from krb5.conf, or else from DNS.
func (k *Kerberos) kdcs(ctx context.Context, realm string) ([]string, error) {
	for _, known := range k.config.Realms {
		if known.Realm == realm && len(known.KDC) > 0 {
			return known.KDC, nil
		}
	}
	var addresses []string
	if k.config.LibDefaults.DNSLookupKDC {
		_, records, err := net.DefaultResolver.LookupSRV(ctx, "kerberos", "tcp", realm+".")
		if failed, ok := errors.AsType[*net.DNSError](err); ok && !failed.IsNotFound {
			return nil, kdcFault("of "+realm, err)
		}
		for _, record := range records {
			host := strings.TrimSuffix(record.Target, ".")
			addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(int(record.Port))))
		}
	}
	if len(addresses) == 0 {
		return nil, fault.New(fault.InvalidSpec, "the Secret's krb5.conf gives no KDC for the realm %s: "+
			"add a kdc under [realms] in that file itself, as include is not followed", realm)
	}
	return addresses, nil
}

func (k *Kerberos) exchange(ctx context.Context, address string, encoded []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, kdcTimeout)
	defer cancel()
	conn, err := k.network.DialContext(ctx, "tcp", strings.TrimPrefix(address, "tcp/"))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	if _, err := conn.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(encoded))), encoded...)); err != nil {
		return nil, err
	}
	var size uint32
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if size > maxResponseBytes {
		return nil, fmt.Errorf("an answer of %d bytes is not a KDC's", size)
	}
	response := make([]byte, size)
	_, err = io.ReadFull(conn, response)
	return response, err
}
