{{/* Labels that select a component's pods. Takes the component's name. */}}
{{- define "jobcache.selector" -}}
app.kubernetes.io/name: jobcache
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* An object's name and labels. Takes the name. Names are fixed, as a cluster has one CSI driver of ours. */}}
{{- define "jobcache.metadata" -}}
name: {{ . }}
labels:
  app.kubernetes.io/name: jobcache
{{- end }}

{{- define "jobcache.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (include "jobcache.text" .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A container's argument. kubelet would expand a $(NAME) in it. */}}
{{- define "jobcache.arg" -}}
- {{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* A string as it is, and a number without the exponent that Helm would give it. */}}
{{- define "jobcache.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ int64 . }}{{ end }}
{{- end }}

{{/* The arguments that the controller and the agent share. */}}
{{- define "jobcache.commonArgs" -}}
- --namespace={{ .Release.Namespace }}
- --verbosity={{ .Values.verbosity | default 0 }}
- --retention={{ include "jobcache.text" .Values.cache.retention }}{{ if not (kindIs "string" .Values.cache.retention) }}s{{ end }}
{{- if hasKey .Values.cache "maxRetention" }}
- --max-retention={{ include "jobcache.text" .Values.cache.maxRetention }}{{ if not (kindIs "string" .Values.cache.maxRetention) }}s{{ end }}
{{- end }}
{{- range .Values.sources.allow }}
{{ include "jobcache.arg" (print "--allow=" .) }}
{{- end }}
{{- if .Values.sources.denyLocal }}
{{- range list "127.0.0.0/8" "0.0.0.0/8" "169.254.0.0/16" "::1/128" "::/128" "fe80::/10" "fd00:ec2::254/128" "100.100.100.200/32" }}
- --deny={{ . }}
{{- end }}
{{- end }}
{{- range .Values.sources.deny }}
{{ include "jobcache.arg" (print "--deny=" .) }}
{{- end }}
{{- with .Values.sources.noProxy }}
{{ include "jobcache.arg" (print "--no-proxy=" .) }}
{{- end }}
{{- if .Values.sources.caBundle }}
- --ca-bundle=/etc/jobcache/ca.crt
{{- end }}
{{- end }}

{{- define "jobcache.proxyEnv" -}}
- name: JOBCACHE_PROXY
  valueFrom:
    secretKeyRef: {name: jobcache-sources, key: proxy}
{{- end }}

{{- define "jobcache.sourcesVolume" -}}
- name: sources
  secret:
    secretName: jobcache-sources
    items: [{key: ca.crt, path: ca.crt}]
{{- end }}

{{- define "jobcache.keeperVolume" -}}
- name: keeper
  hostPath: {path: /run/jobcache, type: DirectoryOrCreate}
{{- end }}

{{- define "jobcache.probes" -}}
startupProbe:
  httpGet: {path: /readyz, port: probes}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 900
readinessProbe:
  httpGet: {path: /readyz, port: probes}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: probes}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A pod template's metadata. Takes a list of the chart's root and the component's name. */}}
{{- define "jobcache.podMetadata" -}}
{{- $root := first . }}
{{- $component := get $root.Values (last .) -}}
labels:
  {{- merge (include "jobcache.selector" (last .) | fromYaml) ($component.podLabels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- $inSecret := list $root.Values.sources.caBundle $root.Values.sources.proxy }}
  {{- if eq (last .) "controller" }}
  {{- $inSecret = append $inSecret $root.Values.sources.baseURI }}
  {{- end }}
  {{- $checksum := toJson $inSecret | sha256sum }}
  {{- $ours := eq (last .) "keeper" | ternary (dict) (dict "jobcache.dev/sources-checksum" $checksum) }}
  {{- if eq (last .) "controller" }}
  {{- /* Its emptyDir is only a cache, and must not keep a node from being scaled down. */}}
  {{- $_ := set $ours "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "listings" }}
  {{- end }}
  {{- merge $ours ($component.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Where a pod may run, and how it pulls. Takes a list of the chart's root and the component's name. */}}
{{- define "jobcache.scheduling" -}}
{{- $root := first . }}
{{- $component := get $root.Values (last .) -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") ($component.nodeSelector | default dict) | toYaml | nindent 2 }}
tolerations:
  - {key: jobcache.dev/agent-not-ready, operator: Exists}
  - {key: startup-taint.cluster-autoscaler.kubernetes.io/jobcache, operator: Exists}
  {{- with $component.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $component.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- if and (eq (last .) "agent") ($root.Values.runtimes).agentClass }}
runtimeClassName: {{ quote $root.Values.runtimes.agentClass }}
{{- end }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
enableServiceLinks: false
{{- end }}

{{- define "jobcache.restricted" -}}
securityContext:
  runAsNonRoot: true
  {{- if not .Values.openShift }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The enabled clouds of workloadIdentity, as JSON. The defaults are repeated here for helm upgrade --reuse-values. */}}
{{- define "jobcache.clouds" -}}
{{- $enabled := dict }}
{{- $audiences := dict "aws" "sts.amazonaws.com" "azure" "api://AzureADTokenExchange" }}
{{- range $name, $cloud := .Values.workloadIdentity }}
{{- if $cloud.enabled }}
{{- $audience := $cloud.audience | default (get $audiences $name) | required (printf "set workloadIdentity.%s.audience" $name) }}
{{- if regexMatch "^(https://)?kubernetes([.]|$)|^jobcache[.]dev/" $audience }}
{{- fail (printf "workloadIdentity.%s.audience is one that this cluster accepts; set the cloud's own" $name) }}
{{- end }}
{{- $_ := set $enabled $name (merge (dict "audience" $audience) $cloud) }}
{{- end }}
{{- end }}
{{- toJson $enabled }}
{{- end }}

{{/* The controller's ports, as JSON. The defaults are repeated here for helm upgrade --reuse-values. */}}
{{- define "jobcache.controllerPorts" -}}
{{ merge (dict) (.Values.controller.ports | default dict) (dict "https" 9443 "metrics" 8080 "probes" 8081) | toJson }}
{{- end }}
