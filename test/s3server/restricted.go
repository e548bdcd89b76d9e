package s3server

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/require"
)

// ReaderExcept is the data of a Secret with new keys, which may list bucket and read all of its objects but one.
func (s *Server) ReaderExcept(t testing.TB, bucket, key string) map[string][]byte {
	t.Helper()
	arn := "arn:aws:s3:::" + bucket
	policy, err := json.Marshal(map[string]any{"Version": "2012-10-17", "Statement": []map[string]any{
		{"Effect": "Allow", "Action": []string{"s3:ListBucket", "s3:GetObject"}, "Resource": []string{arn, arn + "/*"}},
		{"Effect": "Deny", "Action": []string{"s3:GetObject"}, "Resource": []string{arn + "/" + key}},
	}})
	require.NoError(t, err)
	role := credentials.STSAssumeRole{Client: &http.Client{Transport: s.transport}, STSEndpoint: s.URL, Options: credentials.STSAssumeRoleOptions{
		AccessKey: s.accessKey, SecretKey: s.secretKey, Policy: string(policy), DurationSeconds: 12 * 3600,
	}}
	keys, err := role.RetrieveWithCredContext(nil)
	require.NoError(t, err)
	secret := s.Anonymous()
	secret["AWS_ACCESS_KEY_ID"], secret["AWS_SECRET_ACCESS_KEY"] = []byte(keys.AccessKeyID), []byte(keys.SecretAccessKey)
	secret["AWS_SESSION_TOKEN"] = []byte(keys.SessionToken)
	return secret
}
