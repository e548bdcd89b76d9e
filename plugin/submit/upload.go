package submit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/plugin/session"
)

// secrets maps a scheme to a Secret's name. The key "" is the default for all other schemes.
type secrets map[string]string

// family maps each scheme to the scheme that stands for its kind of source.
var family = map[string]string{
	"": "", "hdfs": "hdfs", "webhdfs": "hdfs", "swebhdfs": "hdfs", "s3": "s3", "s3a": "s3",
	"http": "http", "https": "https", "hf": "hf", "oci": "oci",
	"gs": "gs", "az": "az", "abfs": "az", "abfss": "az", "wasb": "az", "wasbs": "az",
}

func parseSecrets(flags []string) (secrets, error) {
	all := secrets{}
	for _, flag := range flags {
		scheme, name, scoped := strings.Cut(flag, "=")
		if !scoped {
			scheme, name = "", flag
		}
		kind, known := family[strings.ToLower(scheme)]
		if !known || name == "" || all[kind] != "" {
			return nil, errors.New("--secret takes a Secret's NAME once, " +
				"and SCHEME=NAME once for each of hdfs, s3, gs, az, http, https, hf and oci")
		}
		all[kind] = name
	}
	return all, nil
}

func (s secrets) of(scheme string) string { return cmp.Or(s[family[scheme]], s[""]) }

func (p *plan) upload(ctx context.Context, s *session.Session, o Options) error {
	if len(p.uploads) == 0 {
		return nil
	}
	secret, err := p.stagingSecret(ctx, s)
	if err != nil {
		return err
	}
	if err := p.setCredentials(secret, o); err != nil {
		return err
	}
	for _, local := range p.uploads {
		sent, err := p.area.Upload(ctx, local)
		switch {
		case err != nil:
			return err
		case sent.Files == 0:
			session.Row(s.ErrOut, local.Name+": already staged")
		default:
			session.Row(s.ErrOut, fmt.Sprintf("%s: uploaded %s in %s",
				local.Name, session.Bytes(sent.Bytes), session.Count(int(sent.Files), "file", "files")))
		}
		if p.area.URI.Scheme != "hdfs" {
			continue
		}
		if err := p.area.CheckReadable(ctx, local, secret); err != nil {
			return fmt.Errorf("%s is staged, but the nodes could not read it, "+
				"as they have neither your user nor your $HADOOP_CONF_DIR; "+
				"give --secret with HADOOP_USER_NAME, core-site.xml and hdfs-site.xml, "+
				"or a --staging that names its NameNode and lets others in: %w",
				local.Name, err)
		}
	}
	return nil
}

// stagingSecret returns the Secret of the staged items, or nil if they have none.
func (p *plan) stagingSecret(ctx context.Context, s *session.Session) (source.Secret, error) {
	name := p.secrets.of(p.area.URI.Scheme)
	if name == "" {
		return nil, nil
	}
	var secret corev1.Secret
	if err := s.Client.Get(ctx, client.ObjectKey{Namespace: s.Namespace, Name: name}, &secret); err != nil {
		return nil, fmt.Errorf("reading --secret for the upload: %w", err)
	}
	return source.NewSecret(secret.Data, secret.Annotations), nil
}

// setCredentials gives the area the items' Secret. For HDFS, anything missing from it comes from this machine's
// environment, as it does for `hadoop fs`.
func (p *plan) setCredentials(secret source.Secret, o Options) error {
	data := source.Secret{}
	maps.Copy(data, secret)
	p.area.Secret = data
	if p.area.URI.Scheme != "hdfs" {
		if o.StagingEndpoint != "" {
			data["AWS_ENDPOINT_URL_S3"] = []byte(o.StagingEndpoint)
		}
		return nil
	}
	if o.StagingEndpoint != "" {
		return errors.New("--staging-endpoint is for S3; an HDFS upload goes to the NameNode that --staging names")
	}
	// If the Secret names a user, the nodes read as that user, so the upload can be private. Otherwise it must be
	// public.
	p.area.Private = data.Text("HADOOP_USER_NAME", "principal") != ""
	if !p.area.Private {
		data["HADOOP_USER_NAME"] = []byte(cmp.Or(o.Getenv("HADOOP_USER_NAME"), o.Getenv("USER")))
	}
	for _, name := range []string{"core-site.xml", "hdfs-site.xml"} {
		if dir := o.Getenv("HADOOP_CONF_DIR"); dir != "" && data.Bytes(name) == nil {
			site, err := os.ReadFile(filepath.Join(dir, name))
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			data[name] = site
		}
	}
	return nil
}
