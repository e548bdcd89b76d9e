// Package submit makes or updates a JobCache from a command line, and starts a Job that uses it.
package submit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/cli-runtime/pkg/printers"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/generic"
	"github.com/jobcache/jobcache/plugin/session"
)

// The values of Options.DryRun, which are the same as kubectl's.
const (
	DryRunNone   = "none"
	DryRunClient = "client"
	DryRunServer = "server"
)

// Options are the command's flags and arguments.
type Options struct {
	Name   string
	Hadoop generic.Options
	// Secrets are each NAME, or SCHEME=NAME.
	Secrets                  []string
	Staging, StagingEndpoint string
	// Links is nil unless the flag was given.
	Links  *bool
	DryRun string

	Image, WorkingDir string
	Command           []string

	// Getenv is used to find the HDFS user and configuration, if the Secret does not have them.
	Getenv func(string) string
}

func (o *Options) check() error {
	switch {
	case len(validation.IsDNS1123Subdomain(o.Name)) > 0 || len(o.Name) > validation.LabelValueMaxLength:
		return fmt.Errorf("%q cannot be a JobCache's name; "+
			"use at most 63 lower-case letters, digits, dashes and dots", o.Name)
	case o.DryRun != DryRunNone && o.DryRun != DryRunClient && o.DryRun != DryRunServer:
		return fmt.Errorf("--dry-run is %q; use client, server or none", o.DryRun)
	case o.Image == "" && (len(o.Command) > 0 || o.WorkingDir != ""):
		return errors.New("a command or a --working-dir is for a Job; add --image")
	case o.WorkingDir != "" && !strings.HasPrefix(o.WorkingDir, "/"):
		return errors.New("--working-dir is a directory in the container; begin it with /")
	}
	return nil
}

// Run creates or updates the JobCache, and starts the Job. With DryRunClient it does not need a cluster.
func Run(ctx context.Context, s *session.Session, o Options) error {
	if err := o.check(); err != nil {
		return err
	}
	cache, err := o.Hadoop.Cache(os.ReadFile)
	if err != nil {
		return err
	}
	if len(cache.Ignored) > 0 {
		session.Row(s.ErrOut, "Warning: these do not concern the cache, and are ignored: "+
			strings.Join(cache.Ignored, ", "))
	}
	p, err := makePlan(ctx, o, cache)
	if err != nil {
		return err
	}
	p.spec.WorkingDirLinks = *cmp.Or(o.Links, cache.Links, new(o.Image != ""))

	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: o.Name}, Spec: p.spec}
	action := "created"
	if o.DryRun != DryRunClient {
		// Do a dry run first, so that a refusal comes before the uploads. The real write comes after them.
		if jc, action, err = apply(ctx, client.NewDryRunClient(s.Client), jc); err != nil {
			return err
		}
	}
	if o.DryRun == DryRunNone {
		if err := p.upload(ctx, s, o); err != nil {
			return err
		}
		if jc, action, err = apply(ctx, s.Client, jc); err != nil {
			return err
		}
	}
	jc.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("JobCache"))
	results := []result{{jc, action}}
	if o.Image != "" {
		job, err := startJob(ctx, s, o)
		if err != nil {
			return fmt.Errorf("JobCache %q is in place, but not its Job: %w", o.Name, err)
		}
		results = append(results, result{job, "created"})
	} else if p.spec.WorkingDirLinks && o.DryRun == DryRunNone && action == "created" {
		session.Row(s.ErrOut, fmt.Sprintf("Give each pod the label %s=%s and a workingDir, "+
			"in which the items will also appear.", v1alpha1.LabelUse, o.Name))
	}
	return report(s, results, o.DryRun)
}

// apply creates the JobCache, or updates the fields that the command line controls and keeps the others.
func apply(
	ctx context.Context, c client.Client, wanted *v1alpha1.JobCache,
) (jc *v1alpha1.JobCache, action string, err error) {
	raced := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err = retry.OnError(retry.DefaultBackoff, raced, func() error {
		jc = &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: wanted.Namespace, Name: wanted.Name}}
		missing := c.Get(ctx, client.ObjectKeyFromObject(jc), jc)
		if client.IgnoreNotFound(missing) != nil {
			return missing
		}
		before := jc.DeepCopy()
		jc.Spec.Files, jc.Spec.Archives = wanted.Spec.Files, wanted.Spec.Archives
		jc.Spec.BaseURI, jc.Spec.WorkingDirLinks = wanted.Spec.BaseURI, wanted.Spec.WorkingDirLinks
		switch {
		case missing != nil:
			action = "created"
			return c.Create(ctx, jc)
		case equality.Semantic.DeepEqual(before.Spec, jc.Spec):
			action = "unchanged"
			return nil
		}
		action = "configured"
		return c.Patch(ctx, jc, client.MergeFrom(before))
	})
	return jc, action, err
}

type result struct {
	object client.Object
	action string
}

func report(s *session.Session, results []result, dryRun string) error {
	var manifests []*unstructured.Unstructured
	for _, r := range results {
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(r.object)
		if err != nil {
			return err
		}
		delete(fields, "status")
		manifest := &unstructured.Unstructured{Object: fields}
		manifest.SetManagedFields(nil)
		manifests = append(manifests, manifest)
	}
	if s.Format == session.YAML {
		var printer printers.YAMLPrinter
		for _, manifest := range manifests {
			if err := printer.PrintObj(manifest, s.Out); err != nil {
				return err
			}
		}
		return nil
	}
	var value any = manifests[0]
	if len(manifests) > 1 {
		value = map[string]any{"apiVersion": corev1.SchemeGroupVersion.String(), "kind": "List", "items": manifests}
	}
	return s.Print(value, func(out io.Writer) {
		suffix := map[string]string{DryRunClient: " (dry run)", DryRunServer: " (server dry run)"}[dryRun]
		for _, r := range results {
			kind := r.object.GetObjectKind().GroupVersionKind().GroupKind().String()
			fmt.Fprintf(out, "%s/%s %s%s\n", strings.ToLower(kind), r.object.GetName(), r.action, suffix)
		}
	})
}
