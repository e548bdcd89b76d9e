package controllers

// The controller's rights. Those with a namespace apply to the chart's own.

// +kubebuilder:rbac:groups=jobcache.dev,resources=jobcaches,verbs=get;list;watch
// +kubebuilder:rbac:groups=jobcache.dev,resources=jobcaches/status,verbs=update
// +kubebuilder:rbac:groups=jobcache.dev,resources=cacheentries,verbs=get;list;watch;create;patch
// +kubebuilder:rbac:groups="",resources=pods,verbs=get;list;watch;patch
// +kubebuilder:rbac:groups="",resources=pods/status,verbs=patch
// +kubebuilder:rbac:groups="",resources=nodes,verbs=list;watch
// +kubebuilder:rbac:groups="",resources=namespaces,verbs=get;list;watch
// +kubebuilder:rbac:groups=jobcache.dev,resources=nodecaches,verbs=list;watch
// +kubebuilder:rbac:groups=jobcache.dev,resources=sharedjobcaches,verbs=list;watch;create;update;delete
// +kubebuilder:rbac:groups=storage.k8s.io,resources=csinodes,verbs=list;watch
// +kubebuilder:rbac:groups="",resources=secrets,verbs=get
// +kubebuilder:rbac:groups="",resources=services,verbs=list;watch
// +kubebuilder:rbac:groups=discovery.k8s.io,resources=endpointslices,verbs=list
// +kubebuilder:rbac:groups="",resources=replicationcontrollers,verbs=get
// +kubebuilder:rbac:groups=apps,resources=replicasets;statefulsets;daemonsets,verbs=get
// +kubebuilder:rbac:groups=apps,resources=controllerrevisions,verbs=get;list
// +kubebuilder:rbac:groups=batch,resources=jobs,verbs=get
// +kubebuilder:rbac:groups=jobset.x-k8s.io,resources=jobsets,verbs=get
// +kubebuilder:rbac:groups=events.k8s.io,resources=events,verbs=create;patch
// +kubebuilder:rbac:groups=authentication.k8s.io,resources=tokenreviews,verbs=create
// +kubebuilder:rbac:groups=admissionregistration.k8s.io,resources=mutatingwebhookconfigurations,resourceNames=jobcache;zz-jobcache,verbs=get;update
// +kubebuilder:rbac:groups=admissionregistration.k8s.io,resources=validatingwebhookconfigurations,resourceNames=jobcache,verbs=get;update

// +kubebuilder:rbac:namespace=jobcache,groups=apps,resources=controllerrevisions,verbs=get;list;watch;create;update;delete
// +kubebuilder:rbac:namespace=jobcache,groups="",resources=configmaps,verbs=get;list;watch;create;update;patch;delete
// +kubebuilder:rbac:namespace=jobcache,groups=discovery.k8s.io,resources=endpointslices,verbs=list;watch
// +kubebuilder:rbac:namespace=jobcache,groups="",resources=secrets,verbs=list;create;update;delete
// +kubebuilder:rbac:namespace=jobcache,groups=coordination.k8s.io,resources=leases,verbs=create
// +kubebuilder:rbac:namespace=jobcache,groups=coordination.k8s.io,resources=leases,resourceNames=jobcache-controller,verbs=get;update
// +kubebuilder:rbac:namespace=jobcache,groups="",resources=events,verbs=create;patch
