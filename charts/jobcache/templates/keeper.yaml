{{- if .Values.onDemand.enabled }}
{{- /* The keeper holds the descriptors of on-demand mounts, so that they outlive the agent. It runs wherever that does. */}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "jobcache.metadata" "jobcache-keeper" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  updateStrategy:
    # The old pod hands the descriptors to the new one. With OnDelete, a tool that waits for the rollout could wait for ever.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "jobcache.selector" "keeper" | nindent 6 }}
  template:
    metadata:
      {{- include "jobcache.podMetadata" (list . "keeper") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- if .Values.openShift }}
      serviceAccountName: jobcache-keeper
      {{- end }}
      {{- include "jobcache.scheduling" (list . "agent") | nindent 6 }}
      containers:
        - name: keeper
          {{- include "jobcache.image" . | nindent 10 }}
          args: [keeper, /keeper]
          env:
            - {name: GOMAXPROCS, value: "1"}
          # Root only to own the socket's directory.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # Under SELinux, a confined container may neither use a host's directory nor take descriptors from the agent.
            seLinuxOptions: {type: spc_t}
          resources: {{ toJson .Values.keeper.resources }}
          volumeMounts:
            - {name: keeper, mountPath: /keeper}
      volumes:
        {{- include "jobcache.keeperVolume" . | nindent 8 }}
{{- end }}
