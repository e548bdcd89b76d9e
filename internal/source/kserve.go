package source

import "maps"

// kserveGroups are the prefixes of KServe's annotations: today's, and that of its days as KFServing.
var kserveGroups = []string{"serving.kserve.io/", "serving.kubeflow.org/"}

// kserveKeys has the key that each of KServe's annotations stands for.
var kserveKeys = map[string]string{
	"s3-endpoint":          "S3_ENDPOINT",
	"s3-usehttps":          "S3_USE_HTTPS",
	"s3-region":            "AWS_DEFAULT_REGION",
	"s3-verifyssl":         "S3_VERIFY_SSL",
	"s3-usevirtualbucket":  "S3_USE_VIRTUAL_BUCKET",
	"s3-useanoncredential": "awsAnonymousCredential",
}

// NewSecret is how a Kubernetes Secret is read. KServe keeps its S3 settings in annotations, which become keys here,
// so that they reach agents and count wherever the data does. The data wins. The result is never nil.
func NewSecret(data map[string][]byte, annotations map[string]string) Secret {
	secret := Secret{}
	maps.Copy(secret, data)
	for _, group := range kserveGroups {
		for name, key := range kserveKeys {
			if value := annotations[group+name]; value != "" && secret.Text(key) == "" {
				secret[key] = []byte(value)
			}
		}
	}
	return secret
}
