# The controller fills this Secret and the webhook's caBundle, so the chart renders the same every time.
apiVersion: v1
kind: Secret
metadata:
  {{- include "jobcache.metadata" "jobcache-tls" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "jobcache.metadata" "jobcache" | nindent 2 }}
webhooks:
  - name: inject.jobcache.dev
    clientConfig:
      service: {name: jobcache-controller, namespace: {{ .Release.Namespace }}, path: /inject, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: Exists}
    # A labelled pod must not start without its files.
    failurePolicy: Fail
    # Containers that a later webhook adds get the volume too.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
