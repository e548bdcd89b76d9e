{{- $audiences := list }}
{{- range include "jobcache.clouds" . | fromJson }}
{{- $audiences = append $audiences .audience }}
{{- end }}
{{- /*
RBAC cannot say which tokens the controller may make. This policy is there even while no cloud is enabled, so that it is
already in force when an upgrade grants that right.
*/}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "jobcache.metadata" "jobcache-tokens" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [serviceaccounts/token], operations: [CREATE]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:jobcache-controller'
  validations:
    - message: jobcache may make a token only for the audience of one enabled cloud
      reason: Forbidden
      expression: >-
        size(object.spec.?audiences.orValue([])) == 1 && object.spec.audiences[0] in {{ toJson $audiences }}
    - message: jobcache may make a token for at most ten minutes
      reason: Forbidden
      expression: object.spec.?expirationSeconds.orValue(3600) <= 600
    - message: jobcache may make no token in its own namespace
      reason: Forbidden
      expression: request.namespace != '{{ .Release.Namespace }}'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-tokens" | nindent 2 }}
spec:
  policyName: jobcache-tokens
  validationActions: [Deny]
{{- if $audiences }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "jobcache.metadata" "jobcache-tokens" | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-tokens" | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: jobcache-tokens}
subjects:
  - {kind: ServiceAccount, name: jobcache-controller, namespace: {{ .Release.Namespace }}}
{{- end }}
