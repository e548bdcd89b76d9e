{{- if .Values.peers.enabled }}
# Nothing dials this Service. Its EndpointSlices tell the controller each agent's address, zone and health.
apiVersion: v1
kind: Service
metadata:
  {{- include "jobcache.metadata" "jobcache-peers" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  clusterIP: None
  selector:
    {{- include "jobcache.selector" "agent" | nindent 4 }}
  ports:
    - {name: peers, port: 7443, targetPort: peers}
{{- end }}
