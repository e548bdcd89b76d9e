{{- $ports := include "jobcache.controllerPorts" . | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "jobcache.metadata" "jobcache-controller" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  strategy:
    {{- if .Values.controller.hostNetwork }}
    # A new pod may need the ports of an old one's node.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 100%}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "jobcache.selector" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "jobcache.podMetadata" (list . "controller") | nindent 6 }}
    spec:
      serviceAccountName: jobcache-controller
      {{- if .Values.controller.hostNetwork }}
      {{- if .Values.openShift }}
      {{- fail "controller.hostNetwork cannot be combined with openShift, whose control plane reaches pods; unset it" }}
      {{- end }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "jobcache.scheduling" (list . "controller") | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "jobcache.selector" "controller" | nindent 14 }}
      containers:
        - name: controller
          {{- include "jobcache.image" . | nindent 10 }}
          args:
            - controller
            - --port={{ int $ports.https }}
            - --metrics-address=:{{ int $ports.metrics }}
            - --probe-address=:{{ int $ports.probes }}
            {{- include "jobcache.commonArgs" . | nindent 12 }}
            {{- if hasKey .Values.cache "namespaceQuota" }}
            {{- include "jobcache.arg" (print "--namespace-quota=" (include "jobcache.text" .Values.cache.namespaceQuota)) | nindent 12 }}
            {{- end }}
            {{- range .Values.sources.namespaces }}
            - --source-namespace={{ . }}
            {{- end }}
            {{- if not .Values.onDemand.enabled }}
            - --no-on-demand
            {{- end }}
            {{- with .Values.sources.staleIfError }}
            - --stale-if-error={{ include "jobcache.text" . }}{{ if not (kindIs "string" .) }}s{{ end }}
            {{- end }}
            {{- range $scheme, $endpoint := .Values.sources.endpoints }}
            {{- if $endpoint }}
            {{- include "jobcache.arg" (printf "--endpoint=%s=%s" $scheme $endpoint) | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- with include "jobcache.clouds" . | fromJson }}
            {{- include "jobcache.arg" (print "--workload-identity=" (toJson .)) | nindent 12 }}
            {{- end }}
            {{- range (.Values.runtimes).recursiveClasses }}
            {{- include "jobcache.arg" (print "--recursive-runtime-class=" .) | nindent 12 }}
            {{- end }}
            {{- if (.Values.runtimes).agentClass }}
            - --non-recursive-default-runtime
            {{- end }}
            {{- range .Values.launchers }}
            {{- include "jobcache.arg" (print "--launcher=" (toJson .)) | nindent 12 }}
            {{- end }}
          env:
            - {name: GOMEMLIMIT, value: 400MiB}
            - name: JOBCACHE_BASE_URI
              valueFrom:
                secretKeyRef: {name: jobcache-sources, key: baseURI}
            {{- include "jobcache.proxyEnv" . | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ int $ports.https }}}
            - {name: metrics, containerPort: {{ int $ports.metrics }}}
            - {name: probes, containerPort: {{ int $ports.probes }}}
          {{- include "jobcache.probes" . | nindent 10 }}
          # It serves on until the API server and the nodes have heard that it is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          {{- include "jobcache.restricted" . | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
          volumeMounts:
            - {name: sources, mountPath: /etc/jobcache, readOnly: true}
            - {name: listings, mountPath: /tmp}
      volumes:
        # The listings of large directories. The controller keeps them within 4Gi.
        - {name: listings, emptyDir: {sizeLimit: 5Gi}}
        {{- include "jobcache.sourcesVolume" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "jobcache.metadata" "jobcache-controller" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "jobcache.selector" "controller" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "jobcache.metadata" "jobcache-controller" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "jobcache.selector" "controller" | nindent 6 }}
