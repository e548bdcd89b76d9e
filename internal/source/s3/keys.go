package s3

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/text"
)

var knownKeys = slices.Concat(accessKeyKeys, secretKeyKeys, tokenKeys, regionKeys, EndpointKeys, []string{
	caKey, caBundleKey, httpsKey, verifyKey, virtualBucketKey, anonymousKey, payerKey, hadoopPayerKey,
})

// otherEndpointKey matches the keys in which other tools keep an S3 server's address.
var otherEndpointKey = regexp.MustCompile(`(?i)^((aws|s3|minio|mlflow)[-_.]?)*endpoint([-_.]?url)?$|^bucket_host$`)

// checkMeantForAWS refuses a Secret that names no server, and whose requests would go to AWS only because its keys
// were not understood. hasIdentity is true if it has credentials, or asks for none.
func checkMeantForAWS(secret source.Secret, hasIdentity bool) error {
	if secret == nil || secret.Text(EndpointKeys...) != "" {
		return nil
	}
	unknownKeys := unknownKeysOf(secret)
	if !hasIdentity && (len(unknownKeys) > 0 || secret.Text(knownKeys...) == "") {
		return fault.New(fault.InvalidSpec, "the Secret has neither S3 credentials nor an endpoint (it has %s): "+
			"give it AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL if the server is not AWS; "+
			"a public AWS bucket needs no secretRef", secret.KeyList())
	}
	for _, key := range unknownKeys {
		value := secret.Text(key)
		if otherEndpointKey.MatchString(key) && value != "" && !strings.Contains(value, ".amazonaws.com") {
			return fault.New(fault.InvalidSpec, "the Secret's key %s is not read, so requests would go to AWS: "+
				"put the server's address in AWS_ENDPOINT_URL", key)
		}
	}
	return nil
}

// unknownKeysOf returns, sorted, the keys that mean nothing to this source.
func unknownKeysOf(secret source.Secret) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(secret)), func(key string) bool {
		return slices.ContainsFunc(knownKeys, func(known string) bool { return source.SameKey(key, known) })
	})
}

func joinKeys(keys []string) string { return text.Clip(strings.Join(keys, ", "), 300) }
