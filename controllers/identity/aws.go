package identity

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/signer"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

const (
	annotationRole = "eks.amazonaws.com/role-arn"
	regionPattern  = `[a-z]{2}(?:-[a-z]+)+-\d+`
)

var (
	roleARN   = regexp.MustCompile(`^arn:([-a-z]+):iam:[-a-z0-9]*:\d*:role/[!-~]{1,600}$`)
	awsRegion = regexp.MustCompile(`^` + regionPattern + `$`)
	ecrHost   = regexp.MustCompile(
		`^(\d{12})\.(?:dkr\.ecr(?:-fips)?\.(` + regionPattern + `)\.amazonaws\.com(?:\.cn)?|dkr-ecr(?:-fips)?\.(` + regionPattern + `)\.on\.aws)$`)
)

// AWS is the chart's workloadIdentity.aws.
type AWS struct {
	Common
	// Region is that of STS, and the first to try for a bucket.
	Region          string `json:"region"`
	STSEndpoint     string `json:"stsEndpoint"`
	StorageEndpoint string `json:"storageEndpoint"`
	ECREndpoint     string `json:"ecrEndpoint"`
}

func (*AWS) name() string { return "aws" }

func (a *AWS) complete() error {
	if a.Region = cmp.Or(a.Region, "us-east-1"); !awsRegion.MatchString(a.Region) {
		return errors.New("region is not a region's name: write it like eu-west-1")
	}
	return errors.Join(
		completeEndpoint("stsEndpoint", &a.STSEndpoint, awsEndpoint("sts", a.Region)),
		completeEndpoint("storageEndpoint", &a.StorageEndpoint, ""), completeEndpoint("ecrEndpoint", &a.ECREndpoint, ""))
}

func awsEndpoint(service, region string) string {
	endpoint := "https://" + service + "." + region + ".amazonaws.com"
	if strings.HasPrefix(region, "cn-") {
		endpoint += ".cn"
	}
	return endpoint
}

func (*AWS) serves(scheme, registry string) bool {
	return scheme == "s3" || scheme == "s3a" || ecrHost.MatchString(registry)
}

func (*AWS) settings() []string {
	return []string{"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REQUEST_PAYER"}
}

func (*AWS) role(account *Account) (string, error) {
	return account.annotation(annotationRole, "arn:aws:iam::123456789012:role/NAME", roleARN.MatchString)
}

type awsKeys struct {
	AccessKeyID                   string `xml:"AccessKeyId"`
	SecretAccessKey, SessionToken string
	Expiration                    time.Time
}

// assumeRole returns keys that may do only what both the role and the session policy allow.
func (a *AWS) assumeRole(ctx context.Context, r *request, policy string) (awsKeys, error) {
	token, err := r.token(ctx)
	if err != nil {
		return awsKeys{}, err
	}
	session := "jobcache@" + r.account.Namespace + "." + r.account.Name // CloudTrail shows it.
	form := url.Values{
		"Action": {"AssumeRoleWithWebIdentity"}, "Version": {"2011-06-15"}, "WebIdentityToken": {token},
		"RoleArn": {r.account.annotations[annotationRole]}, "RoleSessionName": {session[:min(len(session), 64)]},
		"DurationSeconds": {strconv.Itoa(int(lifetime.Seconds()))}, "Policy": {policy},
	}
	var answer struct {
		Keys awsKeys `xml:"AssumeRoleWithWebIdentityResult>Credentials"`
	}
	// STS also gives this code while it cannot fetch the cluster's keys, so AWS's own clients try again too.
	mayPass := func(err error) bool { return strings.Contains(err.Error(), "InvalidIdentityToken") }
	err = retry.OnError(wait.Backoff{Steps: 3, Duration: 200 * time.Millisecond, Factor: 3}, mayPass, func() error {
		return r.post(ctx, call{
			url: a.STSEndpoint + "/", contentType: "application/x-www-form-urlencoded", body: form.Encode(),
			unmarshal: xml.Unmarshal, credentials: []string{token},
		}, &answer)
	})
	if err == nil && answer.Keys.SessionToken == "" {
		err = noCredential(a.STSEndpoint)
	}
	return answer.Keys, err
}

func (a *AWS) storage(ctx context.Context, r *request) (lease[source.Secret], error) {
	region := cmp.Or(r.settings.Text("AWS_REGION", "AWS_DEFAULT_REGION"), a.Region)
	if !awsRegion.MatchString(region) { // It becomes a part of the host's name.
		return lease[source.Secret]{}, fault.New(fault.InvalidSpec,
			"the Secret's AWS_REGION is not a region's name; write it like eu-west-1, or leave it out")
	}
	keys, err := a.assumeRole(ctx, r, bucketPolicy(r.account, r.uri.Host, strings.TrimPrefix(r.uri.Path, "/")))
	return secretOf(keys.Expiration,
		"AWS_ACCESS_KEY_ID", keys.AccessKeyID, "AWS_SECRET_ACCESS_KEY", keys.SecretAccessKey, "AWS_SESSION_TOKEN", keys.SessionToken,
		"AWS_ENDPOINT_URL", a.StorageEndpoint, "AWS_REGION", region, "AWS_REQUEST_PAYER", r.settings.Text("AWS_REQUEST_PAYER"),
	), err
}

func (a *AWS) registry(ctx context.Context, r *request, host, repository string) (login lease[source.Secret], err error) {
	owner, region := "*", a.Region
	if parts := ecrHost.FindStringSubmatch(host); parts != nil {
		owner, region = parts[1], parts[2]+parts[3]
	}
	keys, err := a.assumeRole(ctx, r, repositoryPolicy(r.account, region, owner, repository))
	if err != nil {
		return login, err
	}
	const body = "{}"
	endpoint := cmp.Or(a.ECREndpoint, awsEndpoint("api.ecr", region))
	var answer struct {
		AuthorizationData []struct{ AuthorizationToken []byte }
	}
	err = r.post(ctx, call{
		url: endpoint + "/", contentType: "application/x-amz-json-1.1", body: body,
		unmarshal: json.Unmarshal, credentials: []string{keys.SessionToken},
		sign: func(req *http.Request) *http.Request {
			req.Header.Set("X-Amz-Target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken")
			req.Header.Set("X-Amz-Content-Sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(body))))
			return signer.SignV4WithServiceType(*req, keys.AccessKeyID, keys.SecretAccessKey, keys.SessionToken, region, "ecr")
		},
	}, &answer)
	if err != nil || len(answer.AuthorizationData) == 0 {
		return login, cmp.Or(err, noCredential(endpoint))
	}
	user, password, _ := strings.Cut(string(answer.AuthorizationData[0].AuthorizationToken), ":")
	return secretOf(keys.Expiration, "username", user, "password", password), nil
}
