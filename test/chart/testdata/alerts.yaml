# Cases for `promtool test rules`. Each has a series that must fire, beside a series or a time that must not.
rule_files: [rules.json]
tests:
  - name: one controller is enough, and none fires whether they fail or vanish
    interval: 1m
    input_series:
      - {series: 'up{job="jobcache", component="controller", pod="a"}', values: 0x30 stale}
      - {series: 'up{job="jobcache", component="controller", pod="b"}', values: 1x15 0x14 stale}
      - {series: 'up{job="jobcache", component="agent", node="n1"}', values: 1x60}
    alert_rule_test:
      - {eval_time: 18m, alertname: JobCacheControllerDown}
      - eval_time: 25m
        alertname: JobCacheControllerDown
        exp_alerts:
          - &controller
            exp_labels: {severity: critical}
            exp_annotations:
              summary: No jobcache controller is up.
              description: Pods that use a JobCache cannot be created or start. Look at the pods of the Deployment jobcache-controller.
      - {eval_time: 50m, alertname: JobCacheControllerDown, exp_alerts: [*controller]}

  - name: an agent that restarts is not down
    interval: 1m
    input_series:
      - {series: 'up{job="jobcache", component="agent", node="n1"}', values: 0x20}
      - {series: 'up{job="jobcache", component="agent", node="n2"}', values: 1x10 0x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: JobCacheAgentDown
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The jobcache agent on n1 is down.
              description: Pods there that use a JobCache can neither start nor finish terminating. Look at the agent's log, and at the node.

  - name: one bad disk of two
    interval: 1m
    input_series:
      - {series: 'jobcache_disk_healthy{node="n1", disk="/a"}', values: 0x20}
      - {series: 'jobcache_disk_healthy{node="n1", disk="/b"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: JobCacheDiskUnavailable
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, disk: /a}
            exp_annotations:
              summary: The cache disk /a on n1 takes no new entries.
              description: It is full, read-only, failing or missing. The Node's CacheDiskUnavailable event says which.

  - name: neither a single failure nor a tenant's mistake fires
    interval: 1m
    input_series:
      - {series: 'jobcache_fetch_duration_seconds_count{node="n1", result="SourceUnavailable"}', values: 0+1x30}
      - {series: 'jobcache_fetch_duration_seconds_count{node="n2", result="SourceUnavailable"}', values: 0 1x30}
      - {series: 'jobcache_fetch_duration_seconds_count{node="n2", result="ChecksumMismatch"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: JobCacheFetchesFailing
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, result: SourceUnavailable}
            exp_annotations:
              summary: Fetches on n1 keep failing with SourceUnavailable.
              description: Pods there are waiting. Their events, and the agent's log, name the item and the cause.

  - name: the same evictions from a small cache and a large one
    interval: 1m
    input_series:
      - {series: 'jobcache_evicted_bytes_total{node="n1"}', values: 0+10x120}
      - {series: 'jobcache_space_used_bytes{node="n1", disk="/a"}', values: 90x120}
      - {series: 'jobcache_space_available_bytes{node="n1", disk="/a"}', values: 10x120}
      - {series: 'jobcache_evicted_bytes_total{node="n2"}', values: 0+10x120}
      - {series: 'jobcache_space_used_bytes{node="n2", disk="/a"}', values: 90x120}
      - {series: 'jobcache_space_available_bytes{node="n2", disk="/a"}', values: 900x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: JobCacheChurning
        exp_alerts:
          - exp_labels: {severity: info, node: n1}
            exp_annotations:
              summary: The cache on n1 evicts more than its capacity each hour.
              description: If the same items come back, raise cache.disks[].capacity or cache.retention.

  - name: gates are quick for half an hour, and then slow
    interval: 1m
    input_series:
      - {series: 'jobcache_placement_gate_seconds_bucket{le="5"}', values: 0+10x30 300x30}
      - {series: 'jobcache_placement_gate_seconds_bucket{le="10"}', values: 0+10x60}
      - {series: 'jobcache_placement_gate_seconds_bucket{le="+Inf"}', values: 0+10x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: JobCachePlacementSlow}
      - eval_time: 55m
        alertname: JobCachePlacementSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: jobcache holds some pods for more than 5 s before they are scheduled.
              description: Look at the controller's CPU, and at the API server's latency.

  - name: a full cache, and neither a short wait nor a quota
    interval: 1m
    input_series:
      - {series: 'jobcache_refused_volumes{node="n1", reason="NoSpace"}', values: 1x40}
      - {series: 'jobcache_refused_volumes{node="n2", reason="NoSpace"}', values: 0x35 1x5}
      - {series: 'jobcache_refused_volumes{node="n2", reason="QuotaExceeded"}', values: 1x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: JobCacheFull
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: Pods on n1 wait for room in its cache.
              description: Run `kubectl jobcache top namespaces --node n1`. Give the largest a quota, or add to cache.disks.

  - name: a quota, and neither a short wait nor a full cache
    interval: 1m
    input_series:
      - {series: 'jobcache_refused_volumes{node="n1", reason="QuotaExceeded"}', values: 1x40}
      - {series: 'jobcache_refused_volumes{node="n2", reason="QuotaExceeded"}', values: 0x35 1x5}
      - {series: 'jobcache_refused_volumes{node="n2", reason="NoSpace"}', values: 1x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: JobCacheQuotaReached
        exp_alerts:
          - exp_labels: {severity: info, node: n1}
            exp_annotations:
              summary: Pods on n1 wait because their namespace is at its quota.
              description: Run `kubectl jobcache doctor` to see which namespace.

  - name: a cache of unused entries is not nearly full
    interval: 1m
    input_series:
      - {series: 'jobcache_space_room_bytes{node="n1"}', values: 5x40}
      - {series: 'jobcache_space_used_bytes{node="n1", disk="/a"}', values: 99x40}
      - {series: 'jobcache_space_available_bytes{node="n1", disk="/a"}', values: 1x40}
      - {series: 'jobcache_space_room_bytes{node="n2"}', values: 90x40}
      - {series: 'jobcache_space_used_bytes{node="n2", disk="/a"}', values: 99x40}
      - {series: 'jobcache_space_available_bytes{node="n2", disk="/a"}', values: 1x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: JobCacheNearlyFull
        exp_alerts:
          - exp_labels: {severity: info, node: n1}
            exp_annotations:
              summary: The cache on n1 can make room for less than a tenth of its capacity.
              description: Running pods hold the rest, or other programs have filled its filesystem.

  - name: a long wait
    interval: 1m
    input_series:
      - {series: 'jobcache_longest_wait_seconds{node="n1"}', values: 0+60x40}
      - {series: 'jobcache_longest_wait_seconds{node="n2"}', values: 600x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: JobCachePodWaitingLong
        exp_alerts:
          - exp_labels: {severity: info, node: n1}
            exp_annotations:
              summary: A pod on n1 has waited for its items for more than 30 minutes.
              description: Run `kubectl jobcache doctor` to see which pod.

  - name: the burst of reports after a restart is no lag
    interval: 1m
    input_series:
      - {series: 'workqueue_depth{job="jobcache", component="agent", node="n1"}', values: 500x40}
      - {series: 'workqueue_depth{job="jobcache", component="agent", node="n2"}', values: 0x35 5000x5}
    alert_rule_test:
      - eval_time: 40m
        alertname: JobCacheAgentLagging
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The jobcache agent on n1 is behind with its reports.
              description: Placement and prefetch use old figures for the node. Look at the agent's CPU, and at the API server's latency.
