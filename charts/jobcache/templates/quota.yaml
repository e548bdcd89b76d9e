{{- $classes := list }}
{{- range list .Values.agent .Values.controller }}
{{- if hasPrefix "system-" (.priorityClassName | default "") }}
{{- $classes = append $classes .priorityClassName }}
{{- end }}
{{- end }}
{{- if $classes }}
# Some clusters, GKE's among them, admit these classes outside kube-system only where a quota names them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "jobcache.metadata" "jobcache-agent" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq $classes | toJson }}}
{{- end }}
