{{- /* A quota that cannot be read would be ignored, so it is refused as it is written. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "jobcache.metadata" "jobcache-namespaces" | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: sets-the-quota
      expression: >-
        object.metadata.?annotations[?'jobcache.dev/quota'].hasValue() && (request.operation == 'CREATE' ||
        object.metadata.?annotations[?'jobcache.dev/quota'] != oldObject.metadata.?annotations[?'jobcache.dev/quota'])
  validations:
    - expression: >-
        object.metadata.annotations['jobcache.dev/quota'].matches(
          r'^\s*((100|[0-9]{1,2}(\.[0-9]+)?) ?%|[0-9]{1,16}|[0-9]{1,7}(\.[0-9]+)? ?(?i)[kmg]i?b?|[0-9]{1,4}(\.[0-9]+)? ?(?i)ti?b?)\s*$')
      message: the annotation jobcache.dev/quota must be a size such as 200Gi, or a share of a node's cache such as 25%
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-namespaces" | nindent 2 }}
spec:
  policyName: jobcache-namespaces
  validationActions: [Deny]
