{{- if .Values.openShift }}
{{- /* The agent and the keeper need what only the SCC "privileged" allows. The other pods fit the default one. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "jobcache.metadata" "jobcache-keeper" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "jobcache.metadata" "jobcache-privileged" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-privileged" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: jobcache-privileged}
subjects:
  - {kind: ServiceAccount, name: jobcache-agent, namespace: {{ .Release.Namespace }}}
  - {kind: ServiceAccount, name: jobcache-keeper, namespace: {{ .Release.Namespace }}}
{{- end }}
