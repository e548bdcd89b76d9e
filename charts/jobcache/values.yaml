# The one image of all components. `make image` builds it.
image:
  repository: jobcache
  tag: dev
  pullPolicy: IfNotPresent

# As in a pod's spec: [{name: my-registry}].
imagePullSecrets: []

cache:
  # Directories on each node. Only the default path is created if missing; any other that a node lacks is left out there.
  # A capacity is a size (500Gi, 500G, 500GB) or a share of the filesystem, and is 50% if absent.
  disks:
    - path: /var/lib/jobcache
      capacity: 50%
  # What the cache leaves free on each filesystem: a share, a size, or 0. Keep it above kubelet's eviction threshold of 15%.
  # Unless it is 0, a tenth of the inodes stay free too. Unused and prefetched entries are evicted an eighth earlier.
  minFree: 17%
  # How long an entry stays after its last job, unless its JobCache says otherwise.
  retention: 600s
  # How often each entry's bytes are checked for damage, at idle priority. 0s turns the checks off.
  scrubInterval: 24h

sources:
  # Completes a URI with no scheme, if its JobCache has no baseURI.
  baseURI: ""
  # Host patterns (*.example.org) and CIDRs, checked on every dial and redirect. An empty allow admits all that is not denied.
  allow: []
  # A tenant reaches the cluster's pods and Services only in its own namespace and in these. ["*"] is all.
  # Hosts that allow, baseURI or proxy name are exempt.
  namespaces: []
  # Patterns and CIDRs to refuse, even if allowed.
  deny: []
  # Also deny loopback, link-local, and the metadata addresses of clouds that lie outside those.
  denyLocal: true
  # How long new jobs may have an unreachable item's last version, unless its JobCache says otherwise. With 0s they wait.
  staleIfError: 0s
  # PEM certificates to trust beside the image's.
  caBundle: ""
  # An HTTP or SOCKS5 proxy for all sources.
  proxy: ""
  # The hosts to reach without the proxy, in the form of NO_PROXY.
  noProxy: ""

# More launchers that mark one run's pods with labels, beside Spark, JobSet and LeaderWorkerSet:
# [{kind: Pipeline, labels: [example.org/run-id]}]. docs/lifecycle.md has the other fields.
launchers: []

onDemand:
  # Allow fetchPolicy: OnDemand, which needs FUSE on the nodes, and run the keeper. Turning it off breaks such mounts in running pods.
  enabled: true

peers:
  # Agents take entries from each other, on port 7443, and not each from the origin. If false, the port is closed.
  enabled: true

# kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# How much to log, from 0 to 5.
verbosity: 0

controller:
  # Each serves the webhook and the agents, so a second keeps pods starting while one is down.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  tolerations: []
  nodeSelector: {}
  # No labelled pod starts without a controller.
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}

agent:
  # With no memory limit: what the agent writes is page cache charged to it, and a limit would drop that before pods read it.
  resources:
    requests: {cpu: 50m, memory: 256Mi}
  # GOMEMLIMIT, a soft limit: near it the agent spends CPU on collecting garbage. For on-demand items, raise it and the
  # request by about 110MiB for each TiB of cached pages.
  goMemoryLimit: 192MiB
  tolerations:
    - operator: Exists
  nodeSelector: {}
  # Pods on a node can neither start nor finish terminating without its agent.
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}

# Keeps on-demand mounts open while the agent restarts. It takes the agent's tolerations, nodeSelector and priorityClassName.
keeper:
  resources:
    requests: {cpu: 1m, memory: 16Mi}
  podLabels: {}
  podAnnotations: {}

networkPolicy:
  # Admit only the controller's HTTPS port, the metrics ports, and agents to each other's peer port.
  enabled: false

podMonitor:
  # Have Prometheus scrape both components. Needs the Prometheus operator's CRDs.
  enabled: false
  # The labels by which your Prometheus selects PodMonitors.
  labels: {}

prometheusRule:
  # Install the alerts of monitoring/alerts.yaml. Needs the Prometheus operator's CRDs, and the labels that podMonitor gives.
  enabled: false
  # The labels by which your Prometheus selects rules.
  labels: {}

grafanaDashboard:
  # Put monitoring/dashboard.json in a ConfigMap, for Grafana's dashboard sidecar.
  enabled: false
  # The labels by which the sidecar finds it.
  labels: {grafana_dashboard: "1"}
