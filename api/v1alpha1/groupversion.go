// Package v1alpha1 is the jobcache.dev API: its types, labels and reasons.
//
// +kubebuilder:object:generate=true
// +groupName=jobcache.dev
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is the group and version of these types.
var GroupVersion = schema.GroupVersion{Group: "jobcache.dev", Version: "v1alpha1"}

// AddToScheme registers these types.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &JobCache{}, &JobCacheList{}, &CacheEntry{}, &CacheEntryList{},
		&SharedJobCache{}, &SharedJobCacheList{}, &NodeCache{}, &NodeCacheList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}
