package identity

import (
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf16"

	"github.com/jobcache/jobcache/internal/source/objects"
)

// maxPatternBytes keeps a session policy, which has a key's pattern twice, within AWS's 2,048 characters.
const maxPatternBytes = 400

type statement struct {
	Effect           string
	Action, Resource []string
	Condition        any `json:",omitempty"`
}

func allow(resource []string, actions ...string) statement {
	return statement{Effect: "Allow", Action: actions, Resource: resource}
}

// partitionOf returns the second field of an account's ARNs. Servers other than AWS have their own only for roles.
func partitionOf(account *Account) (partition string, onAWS bool) {
	if partition = roleARN.FindStringSubmatch(account.annotations[annotationRole])[1]; strings.HasPrefix(partition, "aws") {
		return partition, true
	}
	return "aws", false
}

// bucketPolicy is a session policy that reads one object, or those of a directory.
func bucketPolicy(account *Account, bucket, key string) string {
	partition, onAWS := partitionOf(account)
	pattern, whole := patternOf(key)
	objectPattern := pattern
	if !whole || objects.IsDirectory(key) {
		objectPattern += "*"
	}
	bucketARN := "arn:" + partition + ":s3:::" + bucket
	if strings.HasSuffix(bucket, "-s3alias") { // The alias of an access point tells neither its ARN nor its bucket's.
		bucketARN = "arn:" + partition + ":s3:*:*:*"
	}
	list := allow([]string{bucketARN}, "s3:ListBucket", "s3:ListBucketVersions")
	list.Condition = map[string]any{"StringLike": map[string]string{"s3:prefix": pattern + "*"}}
	read := allow([]string{bucketARN + "/" + objectPattern}, "s3:GetObject", "s3:GetObjectVersion")
	if !onAWS {
		return policyOf(read, list)
	}
	// S3 decrypts an object with the caller's rights. The condition keeps the caller from using the key for anything else.
	decrypt := allow([]string{"*"}, "kms:Decrypt")
	decrypt.Condition = map[string]any{"StringLike": map[string]string{"kms:ViaService": "s3.*"}}
	return policyOf(read, list, decrypt)
}

// patternOf returns a pattern that matches a key, or only its start if whole is false.
// A character that has a meaning in a policy becomes ?, which matches any one character.
func patternOf(key string) (pattern string, whole bool) {
	pattern = strings.NewReplacer("*", "?", "$", "?").Replace(key)
	length := 0
	for at, letter := range pattern {
		encoded, _ := json.Marshal(string(letter)) // A string always has an encoding.
		if length += len(asciiOnly(encoded)) - len(`""`); length > maxPatternBytes {
			return pattern[:at], false
		}
	}
	return pattern, true
}

// repositoryPolicy is a session policy that pulls from one repository of ECR, which may be a pull-through cache.
func repositoryPolicy(account *Account, region, owner, repository string) string {
	partition, _ := partitionOf(account)
	arn := fmt.Sprintf("arn:%s:ecr:%s:%s:repository/%s", partition, region, owner, repository)
	return policyOf(allow([]string{"*"}, "ecr:GetAuthorizationToken"), allow([]string{arn},
		"ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer", "ecr:BatchCheckLayerAvailability", "ecr:BatchImportUpstreamImage"))
}

func policyOf(statements ...statement) string {
	policy, _ := json.Marshal(map[string]any{"Version": "2012-10-17", "Statement": statements}) // It holds only strings.
	return asciiOnly(policy)
}

// asciiOnly escapes the other characters of JSON text, most of which STS refuses.
func asciiOnly(text []byte) string {
	var escaped strings.Builder
	for _, unit := range utf16.Encode([]rune(string(text))) {
		if unit < 0x80 {
			escaped.WriteByte(byte(unit))
		} else {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	return escaped.String()
}
