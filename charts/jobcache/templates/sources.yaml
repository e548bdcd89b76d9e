# A Secret, as a proxy's URL may hold a password.
apiVersion: v1
kind: Secret
metadata:
  {{- include "jobcache.metadata" "jobcache-sources" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  proxy: {{ .Values.sources.proxy | default "" | b64enc | quote }}
  ca.crt: {{ .Values.sources.caBundle | default "" | b64enc | quote }}
