---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: jobcaches.jobcache.dev
spec:
  group: jobcache.dev
  names:
    kind: JobCache
    listKind: JobCacheList
    plural: jobcaches
    shortNames:
    - jc
    singular: jobcache
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.revision
      name: Revision
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.jobCount
      name: Jobs
      type: integer
    - jsonPath: .status.nodeCounts.ready
      name: Nodes
      type: integer
    - jsonPath: .status.nodeCounts.fetching
      name: Fetching
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          JobCache lists files and archives that pods need. Label a pod `jobcache.dev/use: NAME`
          and it starts with them mounted read-only, from a copy that its node fetched once.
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
            description: spec lists the items and says how they are served.
            properties:
              archives:
                description: |-
                  archives are served unpacked, each as a directory. The format is detected from the content. It may be
                  zip, jar or tar, plain or compressed with gzip, zstd, xz or bzip2.
                items:
                  description: Archive is a file that is served unpacked.
                  properties:
                    classpath:
                      description: |-
                        classpath puts the file, or the archive's directory, on a labelled pod's Java class path.
                        A directory of jars is added as dir/*.
                      type: boolean
                    fetchPolicy:
                      description: fetchPolicy can only be Eager, as an archive must
                        be unpacked.
                      enum:
                      - Eager
                      - Streaming
                      - OnDemand
                      maxLength: 16
                      type: string
                      x-kubernetes-validations:
                      - message: an archive must be fetched whole to be unpacked;
                          remove fetchPolicy, or list it under files to read it packed
                        rule: self != 'OnDemand' && self != 'Streaming'
                    mountPath:
                      description: |-
                        mountPath is another path at which labelled pods see this item, such as /mnt/models.
                        Its parent directory keeps the image's files.
                      maxLength: 256
                      type: string
                      x-kubernetes-validations:
                      - message: must be an absolute path below /, with no colon,
                          comma, . or .. in it
                        rule: self.matches('^(/+[^/:,[:cntrl:]]+)+/*$') && !self.matches('/[.][.]?(/|$)')
                    name:
                      description: |-
                        name is the item's name in the volume. The default is the URI's #fragment, or else its
                        last path element with the extension. Names must differ in more than letter case.
                      maxLength: 255
                      type: string
                    secretRef:
                      description: |-
                        secretRef names a Secret in this namespace that holds the source's credentials.
                        The Secret is read again for each attempt, and when the source rejects credentials during a download.
                      properties:
                        name:
                          description: name of the Secret.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                    serviceAccountName:
                      description: |-
                        serviceAccountName names a ServiceAccount in this namespace, whose AWS, Google or Azure identity reaches the source.
                        The chart's workloadIdentity must enable that cloud. The item is private.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                    sha256:
                      description: |-
                        sha256 is the digest of the bytes as published, in hex. Bytes that do not match are never mounted.
                        It cannot be used for a directory or with OnDemand.
                      maxLength: 80
                      pattern: ^\s*(sha256:)?[0-9a-fA-F]{64}\s*$
                      type: string
                    stripComponents:
                      description: stripComponents drops this many leading directories
                        from each path, as in tar.
                      format: int32
                      maximum: 255
                      minimum: 0
                      type: integer
                    uri:
                      description: |-
                        uri says where the item is. Its scheme is http, https, hdfs, webhdfs, swebhdfs, s3, s3a, gs, az, abfs, abfss,
                        wasb, wasbs, hf or oci.
                        A #fragment sets the item's name, or gives a digest to verify, as in #sha256=HEX.
                      maxLength: 4096
                      minLength: 1
                      type: string
                  required:
                  - uri
                  type: object
                maxItems: 128
                type: array
                x-kubernetes-list-type: atomic
              baseURI:
                description: |-
                  baseURI is the base for each URI that has no scheme, for example "hdfs://namenode:8020/".
                  The default is the chart's sources.baseURI.
                maxLength: 2048
                type: string
              files:
                description: files are served as they are. A URI that names a directory
                  is served as a directory.
                items:
                  description: File is a file or a directory, served as it is.
                  properties:
                    classpath:
                      description: |-
                        classpath puts the file, or the archive's directory, on a labelled pod's Java class path.
                        A directory of jars is added as dir/*.
                      type: boolean
                    exclude:
                      description: exclude leaves out the files of a directory that
                        match these gitignore patterns, even if include matches them.
                      items:
                        maxLength: 256
                        type: string
                      maxItems: 64
                      type: array
                      x-kubernetes-list-type: atomic
                    fetchPolicy:
                      description: |-
                        fetchPolicy says when the item is downloaded. With Eager, the default, a pod starts once the node has all of it.
                        With Streaming, the pod starts at once while all of it is downloaded, and a read waits for its bytes.
                        With OnDemand, the pod starts at once, and only the pages that it reads are downloaded and cached.
                        OnDemand cannot be used with sha256.
                      enum:
                      - Eager
                      - Streaming
                      - OnDemand
                      type: string
                    include:
                      description: |-
                        include takes only those files of a directory that match these gitignore patterns.
                        The default is all files.
                      items:
                        maxLength: 256
                        type: string
                      maxItems: 64
                      type: array
                      x-kubernetes-list-type: atomic
                    mountPath:
                      description: |-
                        mountPath is another path at which labelled pods see this item, such as /mnt/models.
                        Its parent directory keeps the image's files.
                      maxLength: 256
                      type: string
                      x-kubernetes-validations:
                      - message: must be an absolute path below /, with no colon,
                          comma, . or .. in it
                        rule: self.matches('^(/+[^/:,[:cntrl:]]+)+/*$') && !self.matches('/[.][.]?(/|$)')
                    name:
                      description: |-
                        name is the item's name in the volume. The default is the URI's #fragment, or else its
                        last path element with the extension. Names must differ in more than letter case.
                      maxLength: 255
                      type: string
                    secretRef:
                      description: |-
                        secretRef names a Secret in this namespace that holds the source's credentials.
                        The Secret is read again for each attempt, and when the source rejects credentials during a download.
                      properties:
                        name:
                          description: name of the Secret.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                    serviceAccountName:
                      description: |-
                        serviceAccountName names a ServiceAccount in this namespace, whose AWS, Google or Azure identity reaches the source.
                        The chart's workloadIdentity must enable that cloud. The item is private.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                    sha256:
                      description: |-
                        sha256 is the digest of the bytes as published, in hex. Bytes that do not match are never mounted.
                        It cannot be used for a directory or with OnDemand.
                      maxLength: 80
                      pattern: ^\s*(sha256:)?[0-9a-fA-F]{64}\s*$
                      type: string
                    uri:
                      description: |-
                        uri says where the item is. Its scheme is http, https, hdfs, webhdfs, swebhdfs, s3, s3a, gs, az, abfs, abfss,
                        wasb, wasbs, hf or oci.
                        A #fragment sets the item's name, or gives a digest to verify, as in #sha256=HEX.
                      maxLength: 4096
                      minLength: 1
                      type: string
                  required:
                  - uri
                  type: object
                maxItems: 128
                type: array
                x-kubernetes-list-type: atomic
              hubCache:
                description: |-
                  hubCache lets Hugging Face's libraries find the hf:// files by their repository's id, with no network.
                  It sets HF_HUB_CACHE in a labelled pod, and HF_HUB_OFFLINE=1 unless the container's env sets that.
                type: boolean
              maxAge:
                description: |-
                  maxAge is how old a check of the sources may be when a new job starts.
                  With 10m, a new job reuses a check from the last ten minutes.
                  With 0s, the default, every new job sees the current files.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 10m or 168h
                  rule: self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')
              mountPath:
                default: /jobcache
                description: mountPath is where labelled pods see the items.
                maxLength: 256
                type: string
                x-kubernetes-validations:
                - message: must be an absolute path below /, with no colon, comma,
                    . or .. in it
                  rule: self.matches('^(/+[^/:,[:cntrl:]]+)+/*$') && !self.matches('/[.][.]?(/|$)')
              placement:
                default: {}
                description: placement says how labelled pods are steered towards
                  the nodes that have their data.
                properties:
                  maxPendingPodsPerNode:
                    default: 10
                    description: |-
                      maxPendingPodsPerNode is the same limit for jobcache pods that have not started yet.
                      It includes pods that have been steered to the node but are not bound to it yet.
                    format: int32
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  maxPodsPerNode:
                    default: 100
                    description: maxPodsPerNode is the number of jobcache pods, of
                      any JobCache, at which a node is no longer preferred.
                    format: int32
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  nodesPerSection:
                    default: 2
                    description: nodesPerSection is how many preferred nodes each
                      section has.
                    format: int32
                    maximum: 16
                    minimum: 1
                    type: integer
                  sectionSize:
                    anyOf:
                    - type: integer
                    - type: string
                    default: 256Mi
                    description: |-
                      sectionSize is the length of the sections that a file is divided into. Pods with the annotation
                      jobcache.dev/split-of prefer the same nodes if they start to read in the same section.
                    maxLength: 32
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of bytes from 1 to 1Pi, such as 256Mi
                      rule: string(self).matches('^[0-9]{1,16}([.][0-9]{1,3})?([KMGTP]i|[kMGTP])?$')
                        && quantity(string(self)).compareTo(quantity('1')) >= 0 &&
                        quantity(string(self)).compareTo(quantity('1Pi')) <= 0
                  strategy:
                    default: SoftAffinity
                    description: |-
                      strategy is SoftAffinity to prefer the nodes that have a pod's data, or NoPreference,
                      to leave pods to the scheduler with no gate and no preference.
                    enum:
                    - SoftAffinity
                    - NoPreference
                    type: string
                type: object
              prefetch:
                description: |-
                  prefetch downloads the items to nodes before any pod needs them, and keeps them there.
                  An empty prefetch chooses all nodes, including those that join later.
                  The sources are then checked every 5 minutes, or every maxAge if that is longer.
                properties:
                  nodeCount:
                    description: nodeCount is how many of those nodes to fill. The
                      default is all of them.
                    format: int32
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  nodeSelector:
                    description: nodeSelector limits the choice to nodes with these
                      labels. The default is all nodes that have an agent.
                    properties:
                      matchExpressions:
                        description: matchExpressions is a list of label selector
                          requirements. The requirements are ANDed.
                        items:
                          description: |-
                            A label selector requirement is a selector that contains values, a key, and an operator that
                            relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector
                                applies to.
                              type: string
                            operator:
                              description: |-
                                operator represents a key's relationship to a set of values.
                                Valid operators are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: |-
                                values is an array of string values. If the operator is In or NotIn,
                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                the values array must be empty. This array is replaced during a strategic
                                merge patch.
                              items:
                                type: string
                              type: array
                              x-kubernetes-list-type: atomic
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: |-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-map-type: atomic
                  tolerations:
                    description: tolerations allow nodes with these taints to be chosen,
                      as a pod's tolerations do.
                    items:
                      description: |-
                        The pod this Toleration is attached to tolerates any taint that matches
                        the triple <key,value,effect> using the matching operator <operator>.
                      properties:
                        effect:
                          description: |-
                            Effect indicates the taint effect to match. Empty means match all taint effects.
                            When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                          type: string
                        key:
                          description: |-
                            Key is the taint key that the toleration applies to. Empty means match all taint keys.
                            If the key is empty, operator must be Exists; this combination means to match all values and all keys.
                          type: string
                        operator:
                          description: |-
                            Operator represents a key's relationship to the value.
                            Valid operators are Exists, Equal, Lt, and Gt. Defaults to Equal.
                            Exists is equivalent to wildcard for value, so that a pod can
                            tolerate all taints of a particular category.
                            Lt and Gt perform numeric comparisons (requires feature gate TaintTolerationComparisonOperators).
                          type: string
                        tolerationSeconds:
                          description: |-
                            TolerationSeconds represents the period of time the toleration (which must be
                            of effect NoExecute, otherwise this field is ignored) tolerates the taint. By default,
                            it is not set, which means tolerate the taint forever (do not evict). Zero and
                            negative values will be treated as 0 (evict immediately) by the system.
                          format: int64
                          type: integer
                        value:
                          description: |-
                            Value is the taint value the toleration matches to.
                            If the operator is Exists, the value should be empty, otherwise just a regular string.
                          type: string
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-type: atomic
                type: object
              retention:
                description: |-
                  retention is how long entries stay on a node after the last job there has used them. If several JobCaches share
                  an entry, the longest retention counts. An entry can be evicted earlier if the node needs space.
                  The default is the chart's cache.retention. A longer time than its cache.maxRetention counts as that.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 10m or 168h
                  rule: self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')
              shareWith:
                description: shareWith lets the pods of other namespaces use this
                  JobCache, with its credentials, which they never see.
                properties:
                  namespaceSelector:
                    description: namespaceSelector matches the labels of those namespaces.
                      An empty selector matches all.
                    properties:
                      matchExpressions:
                        description: matchExpressions is a list of label selector
                          requirements. The requirements are ANDed.
                        items:
                          description: |-
                            A label selector requirement is a selector that contains values, a key, and an operator that
                            relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector
                                applies to.
                              type: string
                            operator:
                              description: |-
                                operator represents a key's relationship to a set of values.
                                Valid operators are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: |-
                                values is an array of string values. If the operator is In or NotIn,
                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                the values array must be empty. This array is replaced during a strategic
                                merge patch.
                              items:
                                type: string
                              type: array
                              x-kubernetes-list-type: atomic
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: |-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-map-type: atomic
                required:
                - namespaceSelector
                type: object
              staleIfError:
                description: |-
                  staleIfError lets new jobs start on an item's last known version while its source is unreachable.
                  They may do so until maxAge plus this time has passed since the version was last seen. With 0s they wait.
                  The default is the chart's sources.staleIfError.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 10m or 168h
                  rule: self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')
              workingDirLinks:
                description: |-
                  workingDirLinks makes each item also appear in the workingDir of a labelled pod's containers, beside
                  the image's own files. A pod is refused if none of its containers sets a workingDir.
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: list at least one item, under files or archives
              rule: '(has(self.files) ? size(self.files) : 0) + (has(self.archives)
                ? size(self.archives) : 0) > 0'
            - message: a JobCache has at most 128 items; a directory or an archive
                counts as one
              rule: '(has(self.files) ? size(self.files) : 0) + (has(self.archives)
                ? size(self.archives) : 0) <= 128'
          status:
            description: status shows what the sources hold, and which jobs and nodes
              use it.
            properties:
              conditions:
                description: |-
                  conditions has up to three conditions. Resolved is true if each item's version has been found.
                  Ready is true if, in addition, the content is not known to be bad.
                  With spec.prefetch, Prefetched is true if every chosen node has the revision.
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
              items:
                description: items lists the revision's files, and then its archives.
                items:
                  description: ItemStatus is one item of a revision.
                  properties:
                    keys:
                      description: 'keys identifies the item''s CacheEntries: each
                        has one of these as its key or its digestKey.'
                      items:
                        type: string
                      maxItems: 2
                      type: array
                      x-kubernetes-list-type: atomic
                    lastSeenTime:
                      description: lastSeenTime is when the source last showed this
                        version. It is absent if that was at lastCheckTime.
                      format: date-time
                      type: string
                    name:
                      description: name is the item's name in the volume.
                      type: string
                    sizeBytes:
                      description: sizeBytes is the size as published, before any
                        unpacking. It is absent if the source does not state it.
                      format: int64
                      type: integer
                    version:
                      description: |-
                        version is how the source identifies the content: an ETag, a version id, an mtime and length, a commit
                        or a digest. It is empty if the source has no versions.
                      type: string
                    visibility:
                      description: visibility is Public if all namespaces share a
                        node's copy, and Private if only this one and those that it
                        is shared with use it.
                      enum:
                      - Public
                      - Private
                      type: string
                  required:
                  - name
                  - visibility
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              jobCount:
                description: jobCount is the number of jobs that were pinned to some
                  revision and still have a pod.
                format: int32
                type: integer
              jobs:
                description: jobs lists the newest 32 of those jobs.
                items:
                  description: JobStatus is a set of pods that all see the same bytes.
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
                      description: namespace is that of the job's pods, if it is not
                        the JobCache's.
                      type: string
                    revision:
                      description: revision is the one that the job is pinned to.
                      type: string
                  required:
                  - id
                  - kind
                  - name
                  - revision
                  type: object
                maxItems: 32
                type: array
                x-kubernetes-list-type: atomic
              lastCheckTime:
                description: lastCheckTime is when the check that gave this status
                  began.
                format: date-time
                type: string
              nodeCounts:
                description: nodeCounts counts the nodes that have the revision, are
                  fetching it, or have failed to get it.
                properties:
                  failed:
                    description: failed nodes could not get an item.
                    format: int32
                    type: integer
                  fetching:
                    description: fetching nodes are downloading or unpacking an item.
                    format: int32
                    type: integer
                  ready:
                    description: ready nodes hold every item.
                    format: int32
                    type: integer
                type: object
              observedGeneration:
                description: observedGeneration is the generation of the spec that
                  was last checked.
                format: int64
                type: integer
              revision:
                description: |-
                  revision identifies the spec together with each item's version, as of the last check.
                  While a source is unreachable, it stays the last one that was found.
                type: string
              revisions:
                description: revisions lists the revisions that those jobs are pinned
                  to, newest first. It has at most 64.
                items:
                  description: RevisionStatus is a revision that jobs use.
                  properties:
                    id:
                      description: id is the value of the label jobcache.dev/revision
                        on the pods that have it.
                      type: string
                    items:
                      description: |-
                        items lists the revision's items. It is absent if the revision's record is lost,
                        or if the items of newer revisions already take 256 KiB.
                      items:
                        description: ItemVersion is the version of one item in a revision.
                        properties:
                          name:
                            description: name is the item's name in the volume.
                            type: string
                          version:
                            description: version is how the source identifies the
                              content. It is empty if the source has no versions.
                            type: string
                        required:
                        - name
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    jobCount:
                      description: jobCount is the number of jobs that are pinned
                        to it.
                      format: int32
                      type: integer
                  required:
                  - id
                  - jobCount
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-type: atomic
              size:
                description: size is that of the items together, as published, for
                  people to read. A + means that some item's is unknown.
                type: string
              usedBy:
                description: usedBy lists the other namespaces that have some of those
                  jobs, by name. It has at most 256.
                items:
                  description: NamespaceJobs counts the jobs of one namespace.
                  properties:
                    jobCount:
                      description: jobCount is the number of its jobs that use the
                        JobCache.
                      format: int32
                      type: integer
                    name:
                      description: name of the namespace.
                      type: string
                  required:
                  - jobCount
                  - name
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-type: atomic
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name must have at most 63 characters, as pods give it in a
            label
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
