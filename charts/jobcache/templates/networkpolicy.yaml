{{- if .Values.networkPolicy.enabled }}
{{- /* The API server has no pod to select it by, so the webhook's port is open to all. The broker on it checks tokens. */}}
{{- $own := include "jobcache.controllerPorts" . | fromJson }}
{{- range $component, $ports := dict "controller" (list (int $own.https) (int $own.metrics)) "agent" (list 8080) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "jobcache.metadata" (print "jobcache-" $component) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  podSelector:
    matchLabels:
      {{- include "jobcache.selector" $component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $ports }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
    {{- if and (eq $component "agent") $.Values.peers.enabled }}
    - ports:
        - {port: 7443, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              {{- include "jobcache.selector" "agent" | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
