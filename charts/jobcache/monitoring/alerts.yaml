# A Prometheus rule file. It needs the labels that the chart's PodMonitor gives: job="jobcache", component and node.
groups:
  - name: jobcache
    rules:
      - alert: JobCacheControllerDown
        expr: (sum(up{job="jobcache", component="controller"}) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No jobcache controller is up.
          description: Pods that use a JobCache cannot be created or start. Look at the pods of the Deployment jobcache-controller.
      - alert: JobCacheAgentDown
        expr: max by (node) (up{job="jobcache", component="agent"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The jobcache agent on {{ $labels.node }} is down.
          description: Pods there that use a JobCache can neither start nor finish terminating. Look at the agent's log, and at the node.
      - alert: JobCacheDiskUnavailable
        expr: max by (node, disk) (jobcache_disk_healthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache disk {{ $labels.disk }} on {{ $labels.node }} takes no new entries.
          description: It is full, read-only, failing or missing. The Node's CacheDiskUnavailable event says which.
      # Other results are for a tenant to mend, and show on their JobCache.
      - alert: JobCacheFetchesFailing
        expr: sum by (node, result) (rate(jobcache_fetch_duration_seconds_count{result=~"SourceUnavailable|NoSpace|Internal"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Fetches on {{ $labels.node }} keep failing with {{ $labels.result }}.
          description: Pods there are waiting. Their events, and the agent's log, name the item and the cause.
      - alert: JobCacheFull
        expr: max by (node) (jobcache_refused_volumes{reason="NoSpace"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} wait for room in its cache.
          description: Run `kubectl jobcache top namespaces --node {{ $labels.node }}`. Give the largest a quota, or add to cache.disks.
      - alert: JobCacheNearlyFull
        expr: sum by (node) (jobcache_space_room_bytes) / sum by (node) (jobcache_space_used_bytes + jobcache_space_available_bytes) < 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The cache on {{ $labels.node }} can make room for less than a tenth of its capacity.
          description: Running pods hold the rest, or other programs have filled its filesystem.
      - alert: JobCacheQuotaReached
        expr: max by (node) (jobcache_refused_volumes{reason="QuotaExceeded"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Pods on {{ $labels.node }} wait because their namespace is at its quota.
          description: Run `kubectl jobcache doctor` to see which namespace.
      - alert: JobCachePodWaitingLong
        expr: max by (node) (jobcache_longest_wait_seconds) > 1800
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A pod on {{ $labels.node }} has waited for its items for more than 30 minutes.
          description: Run `kubectl jobcache doctor` to see which pod.
      - alert: JobCacheAgentLagging
        expr: max by (node) (workqueue_depth{job="jobcache", component="agent"}) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The jobcache agent on {{ $labels.node }} is behind with its reports.
          description: Placement and prefetch use old figures for the node. Look at the agent's CPU, and at the API server's latency.
      - alert: JobCacheChurning
        expr: sum by (node) (increase(jobcache_evicted_bytes_total[1h])) / sum by (node) (jobcache_space_used_bytes + jobcache_space_available_bytes) > 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The cache on {{ $labels.node }} evicts more than its capacity each hour.
          description: If the same items come back, raise cache.disks[].capacity or cache.retention.
      - alert: JobCachePlacementSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(jobcache_placement_gate_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: jobcache holds some pods for more than 5 s before they are scheduled.
          description: Look at the controller's CPU, and at the API server's latency.
