{{- range $component := list "controller" "agent" }}
{{- $account := print "jobcache-" $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "jobcache.metadata" $account | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
{{- range $.Files.Get (printf "generated/%s.yaml" $component) | splitList "---\n" | compact }}
{{- $role := fromYaml . }}
{{- /* The generated rules call the release's namespace "jobcache". */}}
{{- $namespace := eq ($role.metadata.namespace | default "") "jobcache" | ternary $.Release.Namespace $role.metadata.namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
metadata:
  {{- include "jobcache.metadata" $account | nindent 2 }}
  {{- with $namespace }}
  namespace: {{ . }}
  {{- end }}
rules:
  {{- toYaml $role.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}Binding
metadata:
  {{- include "jobcache.metadata" $account | nindent 2 }}
  {{- with $namespace }}
  namespace: {{ . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role.kind }}, name: {{ $account }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "jobcache.metadata" "jobcache-edit" | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [jobcache.dev]
    resources: [jobcaches]
    # Reading is not for the role view, since a URI may hold a credential.
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "jobcache.metadata" "jobcache-view-shared" | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [jobcache.dev]
    resources: [sharedjobcaches]
    verbs: [get, list, watch]
