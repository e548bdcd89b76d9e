// Package entryobject builds the CacheEntry that represents an entry on a node.
package entryobject

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

// New returns a CacheEntry with no status. The node is its owner, so that it is deleted with the node.
func New(node *corev1.Node, entry content.Entry) *v1alpha1.CacheEntry {
	policy := v1alpha1.Eager
	if entry.OnDemand {
		policy = v1alpha1.OnDemand
	}
	return &v1alpha1.CacheEntry{
		ObjectMeta: metav1.ObjectMeta{
			Name:            v1alpha1.CacheEntryName(node.Name, string(entry.Key)),
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}},
		},
		Spec: v1alpha1.CacheEntrySpec{
			NodeName: node.Name, Key: string(entry.Key), DigestKey: string(entry.OfferedDigestKey()),
			URI: entry.URI, Version: entry.Version, Type: string(entry.Kind), FetchPolicy: policy,
			Visibility: Visibility(entry), TenantNamespace: entry.Namespace,
		},
	}
}

// Visibility says who may share an entry.
func Visibility(entry content.Entry) v1alpha1.Visibility {
	if entry.Namespace != "" {
		return v1alpha1.Private
	}
	return v1alpha1.Public
}
