---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: nodecaches.jobcache.dev
spec:
  group: jobcache.dev
  names:
    kind: NodeCache
    listKind: NodeCacheList
    plural: nodecaches
    singular: nodecache
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .status.room
      name: Room
      type: string
    - jsonPath: .status.reportTime
      name: Reported
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: NodeCache is the cache of the node with the same name, as a whole.
          That node's agent reports on it.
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
            description: status is written by the node's agent alone.
            properties:
              capacity:
                description: capacity is capacityBytes, for people to read.
                type: string
              capacityBytes:
                description: capacityBytes is the sum of the capacities of the disks
                  that are in use.
                format: int64
                type: integer
              largestRoomBytes:
                description: largestRoomBytes is the most of that which is on one
                  disk, and so the largest item that fits.
                format: int64
                type: integer
              namespaces:
                description: |-
                  namespaces lists the namespaces that have a part of the cache, or a pod that waits for one.
                  If there are more than 512, it has those with the most bytes.
                items:
                  description: NamespaceUsage is one namespace's part of a node's
                    cache.
                  properties:
                    name:
                      description: name of the namespace.
                      maxLength: 63
                      type: string
                    pageBytes:
                      description: pageBytes is the size of the cached pages that
                        its pods have read of OnDemand items.
                      format: int64
                      type: integer
                    podBytes:
                      description: podBytes is the size of the entries that its pods
                        use or wait for.
                      format: int64
                      type: integer
                    prefetchBytes:
                      description: prefetchBytes is the size of the further entries
                        that it prefetches.
                      format: int64
                      type: integer
                    quotaBytes:
                      description: quotaBytes is the most that podBytes, prefetchBytes
                        and pageBytes may add up to. It is absent if there is no limit.
                      format: int64
                      type: integer
                    storedBytes:
                      description: storedBytes is its part of usedBytes, unused entries
                        included. Each entry counts for one namespace.
                      format: int64
                      type: integer
                    volumesOverQuota:
                      description: volumesOverQuota is the number of its pods' volumes
                        that wait with QuotaExceeded.
                      format: int32
                      type: integer
                    volumesWithoutRoom:
                      description: volumesWithoutRoom is the number of its pods' volumes
                        that wait with NoSpace.
                      format: int32
                      type: integer
                  required:
                  - name
                  type: object
                maxItems: 512
                type: array
                x-kubernetes-list-type: atomic
              reportTime:
                description: reportTime is when the agent wrote this. It does so every
                  two minutes, even if nothing has changed.
                format: date-time
                type: string
              room:
                description: room is roomBytes, for people to read.
                type: string
              roomBytes:
                description: roomBytes is what a new pod's items could take, if all
                  were evicted that no pod needs.
                format: int64
                type: integer
              used:
                description: used is usedBytes, for people to read.
                type: string
              usedBytes:
                description: usedBytes is what the entries take, and what running
                  downloads have reserved.
                format: int64
                type: integer
            required:
            - capacityBytes
            - largestRoomBytes
            - roomBytes
            - usedBytes
            type: object
        type: object
    served: true
    storage: true
    subresources: {}
