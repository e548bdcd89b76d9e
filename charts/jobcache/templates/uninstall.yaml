{{/* Before an uninstall, refuse while a pod needs the agent. After it, delete what the controller made. */}}
{{- $check := list
  (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
  (dict "apiGroups" (list "jobcache.dev") "resources" (list "cacheentries") "verbs" (list "list")) }}
{{- $clean := list
  (dict "apiGroups" (list "") "resources" (list "configmaps" "secrets") "verbs" (list "deletecollection"))
  (dict "apiGroups" (list "apps") "resources" (list "controllerrevisions") "verbs" (list "deletecollection"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "resourceNames" (list "jobcache-controller") "verbs" (list "delete")) }}
{{- /* A system class may need the chart's quota, which is gone when the last hook runs. */}}
{{- $values := deepCopy .Values }}
{{- if hasPrefix "system-" ($values.controller.priorityClassName | default "") }}
{{- $_ := unset $values.controller "priorityClassName" }}
{{- end }}
{{- range list
  (dict "step" "check" "hook" "pre-delete" "role" "ClusterRole" "rules" $check)
  (dict "step" "clean" "hook" "post-delete" "role" "Role" "rules" $clean) }}
{{- $name := print "jobcache-uninstall-" .step }}
{{- $hook := dict "helm.sh/hook" .hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "jobcache.metadata" $name | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .role }}
metadata:
  {{- include "jobcache.metadata" $name | nindent 2 }}
  {{- if eq .role "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  annotations: {{ toJson $hook }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .role }}Binding
metadata:
  {{- include "jobcache.metadata" $name | nindent 2 }}
  {{- if eq .role "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .role }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "jobcache.metadata" $name | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $hook | toJson }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "jobcache.selector" "uninstall" | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "jobcache.scheduling" (list (dict "Values" $values) "controller") | nindent 6 }}
      containers:
        - name: {{ .step }}
          {{- include "jobcache.image" $ | nindent 10 }}
          args:
            - uninstall
            - {{ .step }}
            - --namespace={{ $.Release.Namespace }}
            {{- if eq .step "check" }}
            - --release={{ $.Release.Name }}
            - --revision={{ $.Release.Revision }}
            {{- end }}
          {{- include "jobcache.restricted" $ | nindent 10 }}
{{- end }}
