package s3server

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

// ReaderExcept returns the data of a Secret with new keys, which may list bucket and read every object but key.
func (s *Server) ReaderExcept(t testing.TB, bucket, key string) map[string][]byte {
	t.Helper()
	arn := "arn:aws:s3:::" + bucket
	policy, err := json.Marshal(map[string]any{"Version": "2012-10-17", "Statement": []map[string]any{
		{"Effect": "Allow", "Action": []string{"s3:ListBucket", "s3:GetObject"}, "Resource": []string{arn, arn + "/*"}},
		{"Effect": "Deny", "Action": []string{"s3:GetObject"}, "Resource": []string{arn + "/" + key}},
	}})
	require.NoError(t, err)
	return s.temporaryKeys(t, bucket, string(policy))
}
