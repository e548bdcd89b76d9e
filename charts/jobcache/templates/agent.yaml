{{- $defaultDisk := "/var/lib/jobcache" }}
{{- $kubeletDir := clean .Values.kubeletDir -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  {{- include "jobcache.metadata" "jobcache.dev" | nindent 2 }}
    # Without this, OpenShift lets only privileged namespaces have our volumes.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
spec:
  volumeLifecycleModes: [Ephemeral]
  attachRequired: false
  podInfoOnMount: true
  # The files are shared, so no pod's fsGroup may change them.
  fsGroupPolicy: None
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "jobcache.metadata" "jobcache-agent" | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  updateStrategy:
    # Two agents cannot share a node's disks.
    rollingUpdate: {maxUnavailable: 25%, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "jobcache.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "jobcache.podMetadata" (list . "agent") | nindent 6 }}
    spec:
      serviceAccountName: jobcache-agent
      {{- include "jobcache.scheduling" (list . "agent") | nindent 6 }}
      containers:
        - name: agent
          {{- include "jobcache.image" . | nindent 10 }}
          args:
            - agent
            - --node-name=$(NODE_NAME)
            - --pod-uid=$(POD_UID)
            - --memory-limit=$(MEMORY_LIMIT)
            {{- with .Values.agent.bandwidth }}
            {{- include "jobcache.arg" (print "--bandwidth=" (include "jobcache.text" .)) | nindent 12 }}
            {{- end }}
            {{- include "jobcache.arg" (print "--kubelet-dir=" $kubeletDir) | nindent 12 }}
            {{- include "jobcache.arg" (print "--min-free=" (include "jobcache.text" .Values.cache.minFree)) | nindent 12 }}
            - --scrub-interval={{ .Values.cache.scrubInterval | default "24h" }}
            {{- range $i, $disk := .Values.cache.disks }}
            {{- $path := $disk.path | default $defaultDisk | clean }}
            {{- $mountedAt := eq $path $defaultDisk | ternary (printf "/disks/%d" $i) (printf "/disks/%d/%s" $i (base $path)) }}
            {{- $capacity := hasKey $disk "capacity" | ternary $disk.capacity "50%" | include "jobcache.text" }}
            {{- include "jobcache.arg" (print "--disk=" (dict "path" $path "mountedAt" $mountedAt "capacity" $capacity | toJson)) | nindent 12 }}
            {{- end }}
            {{- if .Values.onDemand.enabled }}
            - --keeper-dir=/keeper
            {{- end }}
            {{- if .Values.agent.metricsByNamespace }}
            - --metrics-by-namespace
            {{- end }}
            {{- if .Values.peers.enabled }}
            - --peer-address=:7443
            {{- end }}
            {{- include "jobcache.commonArgs" . | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: MEMORY_LIMIT
              valueFrom: {resourceFieldRef: {resource: limits.memory}}
            {{- with .Values.agent.goMemoryLimit }}
            - {name: GOMEMLIMIT, value: {{ print (trimSuffix "B" .) "B" | quote }}}
            {{- end }}
            {{- include "jobcache.proxyEnv" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: probes, containerPort: 8081}
            {{- if .Values.peers.enabled }}
            - {name: peers, containerPort: 7443}
            {{- end }}
          {{- include "jobcache.probes" . | nindent 10 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubeletDir }}, mountPropagation: Bidirectional}
            - {name: token, mountPath: /var/run/jobcache, readOnly: true}
            {{- if .Values.onDemand.enabled }}
            - {name: keeper, mountPath: /keeper}
            # Here the agent widens its FUSE mounts' read-ahead. Some runtimes give even a privileged container a read-only /sys.
            - {name: read-ahead, mountPath: /sys/devices/virtual/bdi}
            {{- end }}
            - {name: sources, mountPath: /etc/jobcache, readOnly: true}
            {{- range $i, $_ := .Values.cache.disks }}
            - {name: disk-{{ $i }}, mountPath: /disks/{{ $i }}, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        # Created if missing, so that the agent gets to say what is wrong.
        - name: kubelet
          hostPath: {path: {{ quote $kubeletDir }}, type: DirectoryOrCreate}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: jobcache.dev/broker}
        {{- include "jobcache.sourcesVolume" . | nindent 8 }}
        {{- if .Values.onDemand.enabled }}
        {{- include "jobcache.keeperVolume" . | nindent 8 }}
        - name: read-ahead
          hostPath: {path: /sys/devices/virtual/bdi}
        {{- end }}
        # Any other disk is reached through its parent. Mounted itself, a missing one would be created on the root disk, or keep the agent from starting.
        {{- range $i, $disk := .Values.cache.disks }}
        {{- $path := $disk.path | default $defaultDisk | clean }}
        - name: disk-{{ $i }}
          hostPath: {path: {{ eq $path $defaultDisk | ternary $path (dir $path) | quote }}, type: DirectoryOrCreate}
        {{- end }}
