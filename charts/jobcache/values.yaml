# The image that all components run. `make image` builds it.
image:
  repository: jobcache
  tag: dev
  pullPolicy: IfNotPresent

# The Secrets with which to pull the image, as in a pod's spec: [{name: my-registry}].
imagePullSecrets: []

cache:
  # The directories that hold the cache on each node. Only the default path is created if it is missing.
  # A node that lacks any other path does not use that disk.
  # A capacity is a size (500Gi, 500G, 500GB) or a share of the filesystem, and defaults to 50%.
  disks:
    - path: /var/lib/jobcache
      capacity: 50%
  # How much the cache leaves free on each filesystem: a share, a size, or 0. Keep it above kubelet's eviction
  # threshold of 15%. Unless it is 0, a tenth of the inodes stay free too. Eviction of unused and prefetched entries
  # starts at an eighth more than this, which is 19.1% for the default.
  minFree: 17%
  # How long an entry stays on a node after the last job has used it. A JobCache can override this.
  retention: 600s
  # The longest retention that a JobCache can have. A longer one counts as this, or as retention if that is longer.
  maxRetention: 168h
  # The most of one node's cache that a namespace's pods, prefetches and pages may hold: a size, or a share of the
  # disks' capacity. The annotation jobcache.dev/quota on a Namespace overrides it.
  namespaceQuota: 100%
  # How often each entry's bytes are checked for damage, at idle priority. 0s turns the checks off.
  scrubInterval: 24h

sources:
  # The base for URIs that have no scheme, such as hdfs://namenode:8020/. A JobCache can override this.
  baseURI: ""
  # The servers for items whose Secret names none. An item there that needs no Secret is shared by all namespaces.
  endpoints:
    # The S3 server, such as https://minio.example.org:9000. If it is empty, that is AWS.
    s3: ""
    # A mirror of the Hugging Face Hub. If it is empty, the Hub itself is used.
    hf: ""
  # The host patterns (*.example.org) and CIDRs that tenants may download from. They are checked for every connection
  # and redirect. If the list is empty, everything that is not denied is allowed.
  allow: []
  # The namespaces whose pods and Services every tenant may download from, besides its own. ["*"] means all.
  # Hosts that allow, baseURI, endpoints or proxy name can be reached in any namespace.
  namespaces: []
  # The host patterns and CIDRs to refuse, even if they are allowed.
  deny: []
  # Whether to also refuse loopback, link-local and cloud metadata addresses.
  denyLocal: true
  # How long new jobs may start on an item's last known version while its source is unreachable. With 0s they wait.
  # A JobCache can override this.
  staleIfError: 0s
  # PEM certificates to trust in addition to those in the image.
  caBundle: ""
  # An HTTP or SOCKS5 proxy for all sources.
  proxy: ""
  # The hosts to reach without the proxy, in the form of NO_PROXY.
  noProxy: ""

# The clouds that an item may reach with its serviceAccountName. docs/identity.md has a recipe for each.
workloadIdentity:
  aws:
    # Whether IAM roles for service accounts (IRSA) can read S3 and ECR.
    enabled: false
    # The audience of the ServiceAccounts' tokens. Never name one that the API server accepts.
    audience: sts.amazonaws.com
    # The region of STS, which is also the first that is tried for a bucket. If it is empty, that is us-east-1.
    region: ""
    # Where the tokens are sent. If it is empty, that is STS in the region.
    stsEndpoint: ""
    # The S3 server that gets the credentials. If it is empty, that is AWS. sources.endpoints does not apply.
    storageEndpoint: ""
    # ECR's API. If it is empty, that is the one in each registry's region.
    ecrEndpoint: ""
    # Further registry hosts that count as ECR.
    registries: []
  gcp:
    # Whether Workload Identity Federation can read Cloud Storage and Artifact Registry.
    enabled: false
    # The audience of the ServiceAccounts' tokens. On GKE it is PROJECT.svc.id.goog. Elsewhere it is the workload
    # identity provider's full name, which starts with //iam.googleapis.com/.
    audience: ""
    # On GKE only, the cluster, as projects/PROJECT/locations/LOCATION/clusters/NAME.
    cluster: ""
    # Where the tokens are sent. If it is empty, that is Google's STS.
    stsEndpoint: ""
    # The IAM Service Account Credentials API. If it is empty, that is Google's.
    iamEndpoint: ""
    # The server that gets the credentials. If it is empty, that is Cloud Storage.
    storageEndpoint: ""
    # Further registry hosts that count as Artifact Registry.
    registries: []
  azure:
    # Whether Azure Workload Identity can read Blob Storage and ACR.
    enabled: false
    # The audience of the ServiceAccounts' tokens. Never name one that the API server accepts.
    audience: api://AzureADTokenExchange
    # The Entra tenant of the ServiceAccounts that have no annotation for it.
    tenantID: ""
    # Where the tokens are sent. If it is empty, that is Entra in the public cloud.
    authority: ""
    # The server that gets the credentials, with {account} for a storage account's name. If it is empty, that is
    # https://{account}.blob.core.windows.net.
    storageEndpoint: ""
    # Further registry hosts that count as ACR.
    registries: []

# Further systems that mark the pods of one run with labels, so that those pods count as one job.
# Spark, JobSet and LeaderWorkerSet are built in. An example is
# [{kind: Pipeline, labels: [example.org/run-id]}]. docs/lifecycle.md has the other fields.
launchers: []

onDemand:
  # Whether to allow fetchPolicy: OnDemand, which needs FUSE on the nodes, and to run the keeper.
  # Turning it off makes Streaming act as Eager, and breaks the FUSE mounts of running pods.
  enabled: true

peers:
  # Whether agents download from each other, on port 7443. If false, the port is closed, and each node downloads
  # from the origin.
  enabled: true

# kubelet's directory on the nodes. It must match kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# Some runtimes, such as Kata, bind a volume without the mounts inside it. So a pod with a RuntimeClass gets one more
# mount for each item, unless the class is known to bind recursively. docs/nodes.md has the details.
runtimes:
  # The RuntimeClasses that bind recursively, besides runc, crun, gvisor and NVIDIA's.
  recursiveClasses: []
  # If the nodes' default runtime is such a one, the agent does not start. Then name a RuntimeClass with runc or crun
  # here. The agent and the keeper use it, and pods that name no class get those mounts too.
  agentClass: ""

# Whether the cluster is OpenShift. If true, the agent and the keeper may use the SCC privileged, and the other pods
# leave their user id to the cluster.
openShift: false

# How much to log, from 0 to 5.
verbosity: 0

controller:
  # Every replica serves the webhooks and the agents, so with two, pods keep starting while one is down.
  replicas: 2
  # Whether to run on the nodes' network, for a control plane that cannot reach pod addresses. Each replica then needs
  # a node of its own.
  hostNetwork: false
  # The ports that it listens on. With hostNetwork, choose ones that are free on the nodes.
  ports:
    # For the webhooks and the agents.
    https: 9443
    # For Prometheus.
    metrics: 8080
    # For kubelet's probes.
    probes: 8081
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  tolerations: []
  nodeSelector: {}
  # The priority is high because no labelled pod can start without a controller.
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}

agent:
  # There is no memory limit on purpose. The files that the agent writes are charged to it as page cache, and a limit
  # would drop them from memory before pods read them.
  resources:
    requests: {cpu: 50m, memory: 256Mi}
  # The most that a node takes from origins, in bytes a second, such as 500Mi. If it is empty, there is no limit.
  # What nodes send each other does not count.
  bandwidth: ""
  # The agent's GOMEMLIMIT, such as 512MiB. If it is empty, the agent derives it from its node, as docs/performance.md
  # describes. It is a soft limit: near it, the agent spends more CPU on collecting garbage.
  # For on-demand items, raise it and the memory request by about 190MiB for each TiB of cached pages.
  goMemoryLimit: ""
  # Whether to add metrics for each namespace. Any pod can read the metrics, and so would see the namespaces' names.
  metricsByNamespace: false
  tolerations:
    - operator: Exists
  nodeSelector: {}
  # The priority is high because pods that use jobcache can neither start nor finish terminating without the agent.
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}

# The keeper holds the FUSE mounts of Streaming and OnDemand items open while the agent restarts.
# It uses the agent's tolerations, nodeSelector and priorityClassName.
keeper:
  resources:
    requests: {cpu: 1m, memory: 16Mi}
  podLabels: {}
  podAnnotations: {}

networkPolicy:
  # Whether to limit traffic to jobcache's pods. If true, only the controller's HTTPS port and the metrics ports are
  # open, and only agents can reach the port for peers.
  enabled: false

podMonitor:
  # Whether to have Prometheus scrape the controller and the agents. This needs the Prometheus operator's CRDs.
  enabled: false
  # The labels by which your Prometheus selects PodMonitors.
  labels: {}

prometheusRule:
  # Whether to install the alerts in monitoring/alerts.yaml. This needs the Prometheus operator's CRDs, and the target
  # labels that podMonitor adds.
  enabled: false
  # The labels by which your Prometheus selects rules.
  labels: {}

grafanaDashboard:
  # Whether to put monitoring/dashboard.json in a ConfigMap, for Grafana's dashboard sidecar.
  enabled: false
  # The labels by which the sidecar finds it.
  labels: {grafana_dashboard: "1"}
