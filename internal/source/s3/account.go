package s3

import (
	"net/url"

	"github.com/jobcache/jobcache/internal/source"
)

// Account is what a Secret says about the server and the caller, for a client other than the source's own.
type Account struct {
	AccessKey, SecretKey, Token string
	// Endpoint is nil for AWS.
	Endpoint     *url.URL
	Region       string
	BucketInHost bool
	ExtraCA      []byte
}

// AccountOf reads a Secret as the source does.
func AccountOf(secret source.Secret) (Account, error) {
	set, err := readSettings(secret)
	return Account{
		AccessKey: set.accessKey, SecretKey: set.secretKey, Token: set.token,
		Endpoint: set.endpoint, Region: set.firstRegion, BucketInHost: set.bucketInHost, ExtraCA: set.extraCA,
	}, err
}
