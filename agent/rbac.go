package agent

// The agent's rights. The chart's ValidatingAdmissionPolicies keep its writes to its own node.

// +kubebuilder:rbac:groups=jobcache.dev,resources=cacheentries,verbs=list;watch;create;delete
// +kubebuilder:rbac:groups=jobcache.dev,resources=cacheentries/status,verbs=update
// +kubebuilder:rbac:groups=jobcache.dev,resources=nodecaches,verbs=list;watch;create;update
// +kubebuilder:rbac:groups="",resources=nodes,verbs=list;watch;patch
// +kubebuilder:rbac:groups=admissionregistration.k8s.io,resources=mutatingwebhookconfigurations,resourceNames=jobcache,verbs=get

// Events on a Node live in the namespace "default".

// +kubebuilder:rbac:namespace=default,groups=events.k8s.io,resources=events,verbs=create;patch
