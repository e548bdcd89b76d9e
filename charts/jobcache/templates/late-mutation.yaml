{{- /*
The API server calls webhooks in the order of their configurations' names, and calls again only those that matched
the first time. So this one is named to come last, for a pod that got its label from another webhook. A pod that the
first configuration has served has a job id, and costs no second call.
*/}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "jobcache.metadata" "zz-jobcache" | nindent 2 }}
webhooks:
  - name: inject.jobcache.dev
    clientConfig:
      service: {name: jobcache-controller, namespace: {{ .Release.Namespace }}, path: /inject, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: Exists}
        - {key: jobcache.dev/job-id, operator: DoesNotExist}
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
  # A pod that names the volume itself, and leaves out readOnly, could write to files that other pods share.
  - name: read-only.jobcache.dev
    clientConfig:
      service: {name: jobcache-controller, namespace: {{ .Release.Namespace }}, path: /inject, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: has-a-writable-volume
        expression: >-
          object.spec.?volumes.orValue([]).exists(v,
            v.?csi.?driver.orValue('') == 'jobcache.dev' && !v.csi.?readOnly.orValue(false))
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
  # Velero must not copy such a volume either, and some runtimes need a mount for each of its items. Neither is a reason
  # to refuse a pod while no controller answers: one that lacks those mounts is ended before it starts.
  - name: no-backup.jobcache.dev
    clientConfig:
      service: {name: jobcache-controller, namespace: {{ .Release.Namespace }}, path: /inject, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: DoesNotExist}
    matchConditions:
      - name: has-a-volume
        expression: object.spec.?volumes.orValue([]).exists(v, v.?csi.?driver.orValue('') == 'jobcache.dev')
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    admissionReviewVersions: [v1]
---
{{- /* No webhook is sure to be the last. This sees the pod as it will be stored, and needs no controller. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "jobcache.metadata" "jobcache-pods" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: Exists}
  variables:
    - name: owner
      expression: object.metadata.?annotations[?'jobcache.dev/namespace'].orValue('').trim()
    - name: jobCaches
      expression: >-
        [(variables.owner == '' ? '' : string(variables.owner) + '/') + string(object.metadata.labels['jobcache.dev/use'])] +
        object.metadata.?annotations[?'jobcache.dev/also-use'].orValue('').findAll('[a-z0-9./-]+')
    - name: chosen
      expression: object.metadata.?annotations[?'jobcache.dev/containers'].orValue('').findAll('[a-z0-9-]+')
    - name: volumes
      expression: object.spec.?volumes.orValue([]).filter(v, v.?csi.?driver.orValue('') == 'jobcache.dev')
    - name: missing
      expression: >-
        variables.jobCaches.filter(name, !variables.volumes.exists(v,
          ['', request.namespace + '/'].exists(own, own + v.csi.?volumeAttributes.?jobCache.orValue('') == name)))
    - name: unserved
      expression: >-
        (object.spec.?initContainers.orValue([]) + object.spec.containers).filter(c,
          (size(variables.chosen) == 0 || c.name in variables.chosen) &&
          !variables.volumes.all(v,
            !v.name.startsWith('jobcache-items') || c.?volumeMounts.orValue([]).exists(m, m.name == v.name)))
  validations:
    - expression: size(variables.missing) == 0
      reason: Forbidden
      messageExpression: >-
        'the pod would start without the items of JobCache "' + variables.missing[0] + '": a webhook named it after ' +
        'those of jobcache had run, or they leave this namespace out; put the label jobcache.dev/use in the pod or its ' +
        'template, or give that webhook a configuration whose name sorts before zz-jobcache'
    - expression: size(variables.unserved) == 0
      reason: Forbidden
      messageExpression: >-
        'container "' + variables.unserved[0].name + '" would start without the items of JobCache "' +
        variables.jobCaches[0] + '": a webhook added or changed it after those of jobcache had run; if it needs none, ' +
        'list the containers that do in the annotation jobcache.dev/containers'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-pods" | nindent 2 }}
spec:
  policyName: jobcache-pods
  validationActions: [Deny]
