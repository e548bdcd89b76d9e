# A Secret, as a proxy's URL or the base URI may hold a credential.
apiVersion: v1
kind: Secret
metadata:
  {{- include "jobcache.metadata" "jobcache-sources" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  baseURI: {{ .Values.sources.baseURI | default "" | b64enc | quote }}
  proxy: {{ .Values.sources.proxy | default "" | b64enc | quote }}
  ca.crt: {{ .Values.sources.caBundle | default "" | b64enc | quote }}
