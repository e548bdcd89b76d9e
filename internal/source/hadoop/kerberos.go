package hadoop

import (
	"cmp"
	"context"
	"errors"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jcmturner/gokrb5/v8/client"
	"github.com/jcmturner/gokrb5/v8/config"
	"github.com/jcmturner/gokrb5/v8/credentials"
	"github.com/jcmturner/gokrb5/v8/crypto"
	"github.com/jcmturner/gokrb5/v8/iana/nametype"
	"github.com/jcmturner/gokrb5/v8/keytab"
	"github.com/jcmturner/gokrb5/v8/messages"
	"github.com/jcmturner/gokrb5/v8/types"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// expiryMargin keeps a ticket from expiring between here and its service.
	expiryMargin = time.Minute
	// lookupTimeout leaves time, within searchTimeout, to go on without a name.
	lookupTimeout = 2 * time.Second
	maxReferrals  = 5
)

// Kerberos gets tickets with a Secret's keytab. It talks to the KDC itself, because gokrb5's client
// would dial past the address guard, ignore cancellation, and renew tickets in goroutines of its own.
type Kerberos struct {
	network *source.Network
	config  *config.Config
	user    *credentials.Credentials

	// lock guards tickets. It is a channel, so that waiting for it can be cancelled.
	lock    chan struct{}
	tickets map[string]ticket
}

type ticket struct {
	messages.Ticket
	key     types.EncryptionKey
	expires time.Time
}

func newKerberos(secret source.Secret, network *source.Network) (*Kerberos, error) {
	conf, err := parseKrb5Conf(secret.Text("krb5.conf"))
	if err != nil {
		return nil, err
	}
	keys, err := parseKeytab(secret.Bytes("keytab"))
	if err != nil {
		return nil, err
	}
	name, realm, err := selectKeys(keys, secret.Text("principal"), conf.LibDefaults.DefaultRealm)
	if err != nil {
		return nil, err
	}
	// The KDC must answer in a cipher for which the keytab has a key.
	conf.LibDefaults.DefaultTktEnctypeIDs = nil
	for _, entry := range keys.Entries {
		if _, err := crypto.GetEtype(entry.Key.KeyType); err == nil {
			conf.LibDefaults.DefaultTktEnctypeIDs = append(conf.LibDefaults.DefaultTktEnctypeIDs, entry.Key.KeyType)
		}
	}
	conf.LibDefaults.NoAddresses, conf.LibDefaults.Canonicalize = true, false
	return &Kerberos{
		network: network, config: conf, user: credentials.New(name, realm).WithKeytab(keys),
		lock: make(chan struct{}, 1), tickets: map[string]ticket{},
	}, nil
}

// unusedSetting matches a setting that is not needed here. gokrb5 refuses its usual value, "fallback".
var unusedSetting = regexp.MustCompile(`(?m)^\s*dns_canonicalize_hostname\b.*$`)

func parseKrb5Conf(text string) (conf *config.Config, err error) {
	defer Recover(&err, fault.InvalidSpec,
		"the Secret's krb5.conf is malformed: give each setting and each closing brace a line of its own")
	if strings.TrimSpace(text) == "" {
		return nil, fault.New(fault.InvalidSpec,
			"the Secret has a keytab but no krb5.conf: add one that names the realm's KDC")
	}
	conf, err = config.NewFromString(unusedSetting.ReplaceAllString(text, ""))
	if _, harmless := errors.AsType[config.UnsupportedDirective](err); err != nil && !harmless {
		return nil, fault.New(fault.InvalidSpec, "the Secret's krb5.conf is malformed (%w): correct that line", err)
	}
	return conf, nil
}

func parseKeytab(data []byte) (keys *keytab.Keytab, err error) {
	const message = "the Secret's keytab is damaged or is not a keytab: " +
		"store the binary file, with kubectl create secret generic --from-file"
	defer Recover(&err, fault.AccessDenied, message)
	keys = keytab.New()
	if keys.Unmarshal(data) != nil || len(keys.Entries) == 0 { // That error quotes the keys.
		return nil, fault.New(fault.AccessDenied, message)
	}
	return keys, nil
}

// selectKeys leaves in keys only the newest of one principal: the one wanted, or else the first.
func selectKeys(keys *keytab.Keytab, wanted, defaultRealm string) (name, realm string, err error) {
	first := keys.Entries[0].Principal
	firstName := strings.Join(first.Components, "/")
	name, realm, _ = strings.Cut(cmp.Or(wanted, firstName+"@"+first.Realm), "@")
	realm = cmp.Or(realm, defaultRealm, first.Realm)
	all := keys.Entries
	keys.Entries = nil
	for _, entry := range all {
		if strings.Join(entry.Principal.Components, "/") != name || !strings.EqualFold(entry.Principal.Realm, realm) {
			continue
		}
		if len(keys.Entries) > 0 && entry.KVNO > keys.Entries[0].KVNO {
			keys.Entries = nil
		}
		if len(keys.Entries) == 0 || entry.KVNO == keys.Entries[0].KVNO {
			keys.Entries = append(keys.Entries, entry)
		}
	}
	if len(keys.Entries) == 0 {
		return "", "", fault.New(fault.AccessDenied, "the Secret's keytab has no key for its principal: "+
			"set principal to one that klist -k shows, such as %.200q", firstName+"@"+first.Realm)
	}
	return name, keys.Entries[0].Principal.Realm, nil
}

func (k *Kerberos) principal() string { return k.user.UserName() + "@" + k.user.Realm() }

// Client returns a gokrb5 client that holds a ticket for service and knows no KDC, and the ticket's name
// within it. The service is a principal as Hadoop writes them, in which _HOST stands for host.
func (k *Kerberos) Client(ctx context.Context, service, host string) (withTicket *client.Client, name string, err error) {
	defer Recover(&err, fault.AccessDenied,
		"Kerberos failed on a malformed key or answer: check the Secret's keytab, and the kdc in its krb5.conf")
	select {
	case k.lock <- struct{}{}:
		defer func() { <-k.lock }()
	case <-ctx.Done():
		return nil, "", fault.New(fault.SourceUnavailable,
			"the KDC has not answered (%w): check the kdc in the Secret's krb5.conf", ctx.Err())
	}
	tgt, err := k.cached("", func() (ticket, error) { return k.login(ctx) })
	if err != nil {
		return nil, "", err
	}
	granted, err := k.cached(service+" "+host, func() (ticket, error) { return k.serviceTicket(ctx, tgt, service, host) })
	if err != nil {
		return nil, "", err
	}

	cache := &credentials.CCache{}
	cache.DefaultPrincipal.Realm, cache.DefaultPrincipal.PrincipalName = k.user.Realm(), k.user.CName()
	for _, held := range []ticket{tgt, granted} {
		entry := &credentials.Credential{Key: held.key, EndTime: held.expires}
		entry.Server.Realm, entry.Server.PrincipalName = held.Realm, held.SName
		if entry.Ticket, err = held.Marshal(); err != nil {
			return nil, "", k.loginError(err)
		}
		cache.Credentials = append(cache.Credentials, entry)
	}
	if withTicket, err = client.NewFromCCache(cache, config.New()); err != nil {
		return nil, "", k.loginError(err)
	}
	return withTicket, granted.SName.PrincipalNameString(), nil
}

func (k *Kerberos) cached(name string, fetch func() (ticket, error)) (ticket, error) {
	if held := k.tickets[name]; time.Until(held.expires) > expiryMargin {
		return held, nil
	}
	fetched, err := fetch()
	if err == nil {
		k.tickets[name] = fetched
	}
	return fetched, err
}

// serviceTicket crosses into the service's realm if it is another, and follows referrals.
func (k *Kerberos) serviceTicket(ctx context.Context, tgt ticket, service, host string) (ticket, error) {
	name, serviceRealm, _ := strings.Cut(service, "@")
	if strings.Contains(name, "_HOST") {
		host = hostName(ctx, host)
		name = strings.ReplaceAll(name, "_HOST", host)
	}
	realm := k.user.Realm()
	wanted := types.NewPrincipalName(nametype.KRB_NT_PRINCIPAL, name)
	next := wanted
	serviceRealm = cmp.Or(serviceRealm, k.config.ResolveRealm(host), realm)
	if serviceRealm != realm {
		next = types.NewPrincipalName(nametype.KRB_NT_SRV_INST, "krbtgt/"+serviceRealm)
	}
	for range maxReferrals {
		granted, err := k.requestTicket(ctx, realm, tgt, next)
		if err != nil {
			return ticket{}, err
		}
		other, referred := strings.CutPrefix(granted.SName.PrincipalNameString(), "krbtgt/")
		if !referred {
			return granted, nil
		}
		tgt, realm, next = granted, other, wanted
	}
	return ticket{}, fault.New(fault.AccessDenied,
		"the KDCs keep referring %s to one another: check [domain_realm] in the Secret's krb5.conf", name)
}

// hostName is the name in a service's principal: an address is looked up, as Hadoop does.
func hostName(ctx context.Context, host string) string {
	if net.ParseIP(host) != nil {
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		defer cancel()
		names, _ := net.DefaultResolver.LookupAddr(ctx, host) // With no name, the address itself is tried.
		for _, name := range names {
			if addresses, _ := net.DefaultResolver.LookupHost(ctx, name); slices.Contains(addresses, host) {
				return strings.ToLower(strings.TrimSuffix(name, "."))
			}
		}
	}
	return host
}
