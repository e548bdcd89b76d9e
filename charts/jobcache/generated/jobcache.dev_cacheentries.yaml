---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: cacheentries.jobcache.dev
spec:
  group: jobcache.dev
  names:
    kind: CacheEntry
    listKind: CacheEntryList
    plural: cacheentries
    shortNames:
    - ce
    singular: cacheentry
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: State
      type: string
    - jsonPath: .status.refCount
      name: Refs
      type: integer
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.item
      name: Item
      type: string
    - jsonPath: .spec.version
      name: Version
      type: string
    - jsonPath: .status.heldBy
      name: Held-By
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.uri
      name: URI
      priority: 1
      type: string
    - jsonPath: .spec.visibility
      name: Visibility
      priority: 1
      type: string
    - jsonPath: .status.disk
      name: Disk
      priority: 1
      type: string
    - jsonPath: .status.evictionTime
      name: Eviction
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          CacheEntry is one cached item on one node. That node's agent reports on it.
          Deleting a CacheEntry evicts the entry if no job uses it. If a job does, the agent creates the CacheEntry again.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: spec says what the entry is, and what should become of it.
            properties:
              digestKey:
                description: |-
                  digestKey is set if the item has a sha256, and may be set for a file from the Hugging Face Hub.
                  Once the entry is ready, it serves every item with the same digestKey.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              evictionPolicy:
                default: WhenExpired
                description: |-
                  evictionPolicy says when an unused entry is deleted. With WhenExpired it stays for its retention.
                  With WhenUnused it is deleted as soon as no job uses it.
                enum:
                - WhenExpired
                - WhenUnused
                type: string
              fetchPolicy:
                description: fetchPolicy is OnDemand if the node keeps only the pages
                  that were read.
                enum:
                - Eager
                - Streaming
                - OnDemand
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              key:
                description: key is a hash of everything that decides the entry's
                  bytes. It is the same on every node.
                maxLength: 32
                pattern: ^[0-9a-f]{32}$
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              nodeName:
                description: nodeName is the node that holds the entry.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              requestedBy:
                description: |-
                  requestedBy are the JobCaches that prefetch the entry to this node.
                  The entry does not expire while the list has any.
                items:
                  description: JobCacheReference names a JobCache.
                  properties:
                    name:
                      description: name of the JobCache.
                      maxLength: 63
                      type: string
                    namespace:
                      description: namespace of the JobCache.
                      maxLength: 63
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              tenantNamespace:
                description: tenantNamespace is the namespace whose JobCaches alone
                  may use a private entry.
                maxLength: 63
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              type:
                description: type is File, Directory or Archive. An archive is stored
                  unpacked.
                enum:
                - File
                - Directory
                - Archive
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              uri:
                description: uri is where the entry came from, without user info or
                  query.
                maxLength: 20480
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              version:
                description: version is the version that the source gave the item,
                  such as an ETag or a commit.
                maxLength: 256
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
              visibility:
                description: visibility is Public if every namespace may share the
                  entry, and otherwise Private.
                enum:
                - Public
                - Private
                type: string
                x-kubernetes-validations:
                - message: what an entry is cannot change
                  rule: self == oldSelf
            required:
            - key
            - nodeName
            - type
            - uri
            - visibility
            type: object
            x-kubernetes-validations:
            - message: what an entry is cannot change
              rule: has(self.version) == has(oldSelf.version) && has(self.digestKey)
                == has(oldSelf.digestKey) && has(self.tenantNamespace) == has(oldSelf.tenantNamespace)
                && has(self.fetchPolicy) == has(oldSelf.fetchPolicy)
          status:
            description: status is written by the node's agent alone.
            properties:
              conditions:
                description: conditions has the condition Ready. Its reason is Cached
                  or Fetching, or says why the fetch failed.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              disk:
                description: disk is the path, among the chart's cache.disks, that
                  holds the entry.
                type: string
              diskBytes:
                description: diskBytes is the space that the entry takes.
                format: int64
                type: integer
              evictionTime:
                description: |-
                  evictionTime is when the entry will be deleted, unless a job uses it first.
                  It is absent while the entry is in use.
                format: date-time
                type: string
              fetchDuration:
                description: fetchDuration is how long it took to download, unpack
                  and flush.
                pattern: ^([0-9]{1,5}(\.[0-9]{1,3})?(ms|s|m|h)){1,4}$
                type: string
              fetchedBytes:
                description: fetchedBytes is how many bytes have been downloaded for
                  the entry.
                format: int64
                type: integer
              fetchedFrom:
                description: 'fetchedFrom is where most of the bytes came from: Origin,
                  or Peer for other nodes.'
                type: string
              heldBy:
                description: 'heldBy names the namespaces whose pods or prefetches
                  hold the entry: the first three, and how many more there are.'
                type: string
              item:
                description: item is the name that the entry's latest pod has for
                  it. If that is not known, it is the end of the URI.
                type: string
              jobs:
                description: jobs lists the first 32 jobs that use the entry.
                items:
                  description: JobReference names a job.
                  properties:
                    id:
                      description: id is the value of the label jobcache.dev/job-id
                        on the job's pods.
                      type: string
                    kind:
                      description: |-
                        kind is the kind of the pods' launcher or owner. It is Pod for a pod with no owner,
                        and Label for pods that share a jobcache.dev/job label.
                      type: string
                    name:
                      description: name is the owner's or the pod's name, or the label's
                        value.
                      type: string
                    namespace:
                      description: namespace of the job's pods.
                      type: string
                    revisions:
                      additionalProperties:
                        type: string
                      description: |-
                        revisions maps the name of each JobCache through which the job uses the entry to the job's revision of it.
                        The controller can recover a lost pin from this.
                      type: object
                  required:
                  - kind
                  - name
                  - namespace
                  type: object
                maxItems: 32
                type: array
                x-kubernetes-list-type: atomic
              manifestDigest:
                description: |-
                  manifestDigest is the digest of the entry's manifest, which lists its files and their hashes.
                  It is the same on all nodes that have the same bytes.
                maxLength: 128
                type: string
              packedBytes:
                description: |-
                  packedBytes is the additional space that the entry's packed archives take.
                  The node keeps them for peers until it needs the space.
                format: int64
                type: integer
              readyTime:
                description: readyTime is when the entry became complete.
                format: date-time
                type: string
              refCount:
                description: refCount is the number of jobs, not pods, that use the
                  entry on this node.
                format: int32
                type: integer
              size:
                description: size is diskBytes, for people to read. During a download
                  it is how much has come, as in "12 MiB of 2.0 GiB".
                type: string
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.nodeName
    served: true
    storage: true
    subresources:
      status: {}
