---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: sharedjobcaches.jobcache.dev
spec:
  group: jobcache.dev
  names:
    kind: SharedJobCache
    listKind: SharedJobCacheList
    plural: sharedjobcaches
    shortNames:
    - sjc
    singular: sharedjobcache
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.jobCache.namespace
      name: Owner
      type: string
    - jsonPath: .status.jobCache.name
      name: JobCache
      type: string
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
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          SharedJobCache shows a namespace a JobCache that another namespace shares with it. Its name is OWNER.NAME.
          The controller writes it, and leaves out the items' URIs and credentials. It gives no access by itself.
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
          status:
            description: status is taken from the JobCache.
            properties:
              conditions:
                description: conditions has the JobCache's condition Ready.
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
              jobCache:
                description: jobCache names the JobCache.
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
              mountPath:
                description: mountPath is where labelled pods see the items.
                type: string
              revision:
                description: revision is the one that a new job gets, as of the last
                  check.
                type: string
              size:
                description: size is that of the items together, for people to read.
                type: string
            required:
            - jobCache
            type: object
        required:
        - status
        type: object
    served: true
    storage: true
    subresources: {}
