// Package certificate maintains the certificate with which the controller serves the webhooks and the broker, and the
// certificate authority for traffic between agents.
package certificate

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/peercert"
)

// SecretName is the Secret that the replicas share the certificate in. The chart creates it empty.
const SecretName = "jobcache-tls"

// lateConfiguration is the chart's second mutating configuration, for pods that another webhook labels.
const lateConfiguration = "zz-jobcache"

const (
	lifetime    = 365 * 24 * time.Hour
	renewBefore = 90 * 24 * time.Hour
	interval    = 2 * time.Second
	retryAfter  = 500 * time.Millisecond
	keyCABundle = "ca.crt"
	keyPeerSeed = "peers.seed"
)

var (
	errNone      = errors.New("there is no serving certificate yet")
	errImmutable = errors.New("the Secret was immutable, so it has been deleted and will be made again")
)

// Rotator issues and renews the certificate, and publishes its CA in the webhook configurations, where agents find it
// too. It reads the Secret from the API server, because kubelet would take a minute to refresh a volume.
type Rotator struct {
	Client kube.Client
	// Host is the name that callers dial.
	Host string

	serving atomic.Pointer[tls.Certificate]
	peers   atomic.Pointer[peercert.Authority]
}

// Start keeps the certificate up to date until ctx ends.
func (r *Rotator) Start(ctx context.Context) error {
	for {
		wait := interval
		if err := r.Sync(ctx, time.Now()); err != nil {
			wait = retryAfter
			if kube.IgnoreStale(err) != nil || r.serving.Load() == nil {
				log.FromContext(ctx).Error(err, "Could not refresh the serving certificate")
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(wait):
		}
	}
}

// NeedLeaderElection is false, as every replica serves.
func (*Rotator) NeedLeaderElection() bool { return false }

// Sync issues a certificate if there is no valid one, and starts serving it once callers trust it.
func (r *Rotator) Sync(ctx context.Context, now time.Time) error {
	// Read this before the Secret, so that a replica that read an old CA cannot publish it over a newer one.
	var config admissionv1.MutatingWebhookConfiguration
	if err := r.Client.Live.Get(ctx, client.ObjectKey{Name: brokerapi.WebhookConfiguration}, &config); err != nil {
		return err
	}
	others, othersErr := r.otherConfigurations(ctx)
	secret, err := r.secret(ctx, &config)
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	if err != nil || now.Add(renewBefore).After(pair.Leaf.NotAfter) || !r.trusted(&pair, secret.Data[keyCABundle]) ||
		len(secret.Data[keyPeerSeed]) != ed25519.SeedSize {
		if pair, err = r.issue(ctx, secret, published(&config)); err != nil {
			return fmt.Errorf("issuing a certificate: %w", err)
		}
	}
	bundle := secret.Data[keyCABundle]
	justPublished := !bytes.Equal(published(&config), bundle)
	if err := r.publish(ctx, &config, bundle); err != nil {
		return err
	}
	for _, other := range others {
		othersErr = errors.Join(othersErr, kube.IgnoreStale(r.publish(ctx, other, bundle)))
	}
	peers, err := peercert.NewAuthority([ed25519.SeedSize]byte(secret.Data[keyPeerSeed]))
	if err != nil {
		return err
	}
	r.peers.Store(peers)
	// The API server takes a moment to use a new bundle, so the old certificate serves until the next Sync.
	if old := r.serving.Load(); old == nil || !justPublished || !r.trusted(old, bundle) {
		r.serving.Store(&pair)
	}
	return othersErr
}

// otherConfigurations reads the webhook configurations that pods can start without, so a missing one is no failure.
func (r *Rotator) otherConfigurations(ctx context.Context) (found []client.Object, failure error) {
	for name, config := range map[string]client.Object{
		lateConfiguration:              &admissionv1.MutatingWebhookConfiguration{},
		brokerapi.WebhookConfiguration: &admissionv1.ValidatingWebhookConfiguration{},
	} {
		err := r.Client.Live.Get(ctx, client.ObjectKey{Name: name}, config)
		if err == nil {
			found = append(found, config)
		}
		failure = errors.Join(failure, client.IgnoreNotFound(err))
	}
	return found, failure
}

// secret reads the Secret. If it was deleted, it creates an empty one, with the metadata by which Helm recognizes it.
func (r *Rotator) secret(ctx context.Context, config *admissionv1.MutatingWebhookConfiguration) (*corev1.Secret, error) {
	secret := &corev1.Secret{}
	if err := r.Client.Live.Get(ctx, r.Client.Own(SecretName), secret); !apierrors.IsNotFound(err) {
		return secret, err
	}
	log.FromContext(ctx).Info("Restoring a deleted Secret", "name", SecretName)
	secret.ObjectMeta = metav1.ObjectMeta{Namespace: r.Client.Namespace, Name: SecretName, Labels: config.Labels}
	for key, value := range config.Annotations {
		if strings.HasPrefix(key, "meta.helm.sh/") {
			metav1.SetMetaDataAnnotation(&secret.ObjectMeta, key, value)
		}
	}
	err := r.Client.Create(ctx, secret)
	if apierrors.IsAlreadyExists(err) {
		secret = &corev1.Secret{}
		err = r.Client.Live.Get(ctx, r.Client.Own(SecretName), secret)
	}
	return secret, err
}

// trusted reports whether a caller with this CA bundle would accept pair.
func (r *Rotator) trusted(pair *tls.Certificate, bundle []byte) bool {
	roots, err := certutil.NewPoolFromBytes(bundle)
	if err != nil {
		return false
	}
	intermediates := x509.NewCertPool()
	for _, der := range pair.Certificate[1:] {
		if certificate, err := x509.ParseCertificate(der); err == nil {
			intermediates.AddCert(certificate)
		}
	}
	_, err = pair.Leaf.Verify(x509.VerifyOptions{DNSName: r.Host, Roots: roots, Intermediates: intermediates})
	return err == nil
}

// issue puts a new certificate in the Secret. earlier is the CA bundle that callers have now.
func (r *Rotator) issue(ctx context.Context, secret *corev1.Secret, earlier []byte) (tls.Certificate, error) {
	if ptr.Deref(secret.Immutable, false) {
		err := r.Client.Delete(ctx, secret, client.Preconditions{UID: &secret.UID})
		return tls.Certificate{}, cmp.Or(err, errImmutable)
	}
	chain, key, err := certutil.GenerateSelfSignedCertKeyWithOptions(certutil.SelfSignedCertKeyOptions{
		Host: r.Host, MaxAge: lifetime,
	})
	if err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return pair, err
	}
	// Replicas serve the old certificate until their next Sync, so the old CA stays trusted.
	trusted := []*x509.Certificate{authority(&pair)}
	if certificates, err := certutil.ParseCertsPEM(earlier); err == nil {
		trusted = append(trusted, certificates[0])
	}
	if old := r.serving.Load(); old != nil {
		trusted = append(trusted, authority(old))
	}
	trusted = slices.DeleteFunc(trusted, func(c *x509.Certificate) bool { return c == nil })
	bundle, err := certutil.EncodeCertificates(slices.CompactFunc(trusted, (*x509.Certificate).Equal)...)
	if err != nil {
		return pair, err
	}
	seed := secret.Data[keyPeerSeed]
	if len(seed) != ed25519.SeedSize {
		seed = make([]byte, ed25519.SeedSize)
		_, _ = rand.Read(seed)
	}
	secret.Data = map[string][]byte{
		corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key, keyCABundle: bundle, keyPeerSeed: seed,
	}
	return pair, r.Client.Update(ctx, secret)
}

func published(config *admissionv1.MutatingWebhookConfiguration) []byte {
	if len(config.Webhooks) == 0 {
		return nil
	}
	return config.Webhooks[0].ClientConfig.CABundle
}

// authority is the last certificate of a chain, or nil if that is malformed.
func authority(pair *tls.Certificate) *x509.Certificate {
	ca, _ := x509.ParseCertificate(pair.Certificate[len(pair.Certificate)-1])
	return ca
}

func (r *Rotator) publish(ctx context.Context, config client.Object, bundle []byte) error {
	stale := false
	set := func(webhook *admissionv1.WebhookClientConfig) {
		stale = stale || !bytes.Equal(webhook.CABundle, bundle)
		webhook.CABundle = bundle
	}
	switch config := config.(type) {
	case *admissionv1.MutatingWebhookConfiguration:
		for i := range config.Webhooks {
			set(&config.Webhooks[i].ClientConfig)
		}
	case *admissionv1.ValidatingWebhookConfiguration:
		for i := range config.Webhooks {
			set(&config.Webhooks[i].ClientConfig)
		}
	}
	if !stale {
		return nil
	}
	return r.Client.Update(ctx, config)
}

// Get is a tls.Config's GetCertificate.
func (r *Rotator) Get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if pair := r.serving.Load(); pair != nil {
		return pair, nil
	}
	return nil, errNone
}

// Peers returns the certificate authority for agents, which all replicas share. It stays the same across renewals, and
// changes only if the Secret is emptied or deleted.
func (r *Rotator) Peers() (*peercert.Authority, error) {
	if peers := r.peers.Load(); peers != nil {
		return peers, nil
	}
	return nil, errNone
}

// Ready is a readiness check.
func (r *Rotator) Ready(*http.Request) error {
	_, err := r.Get(nil)
	return err
}
