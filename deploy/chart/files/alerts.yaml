# Prometheus alerting rules for one Longwatch instance. The chart makes a PrometheusRule of them, with its own
# selector in place of job="longwatch-metrics". Without the chart, name the scrape job so or replace that text.
#
# Every watcher reports the whole instance, so their series are combined with `max`.
groups:
  - name: longwatch
    rules:
      - alert: LongwatchNoWorker
        expr: absent(longwatch_passes_total{job="longwatch-metrics"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Longwatch worker is running.
          description: Wake-ups wait in Temporal, and operations make no progress. Check the worker's pods.

      - alert: LongwatchNoWatcher
        expr: absent(longwatch_events_total{job="longwatch-metrics"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Longwatch watcher is running.
          description: Changes in the cluster go unseen, and keys are not counted. Check the watcher's pods.

      - alert: LongwatchNotReady
        expr: longwatch_ready{job="longwatch-metrics"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Longwatch process is not ready.
          description: The /readyz of {{ $labels.instance }} says why.

      - alert: LongwatchWorkerBlocked
        expr: max by (namespace, job, cause) (longwatch_worker_blocked{job="longwatch-metrics"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Another Temporal drives this instance, or its workers cannot keep records.
          description: The workers' log and `longwatch get` say more about {{ $labels.cause }}.

      - alert: LongwatchWatchSilent
        expr: min by (namespace, job, resource, scope, selector) (longwatch_watch_age_seconds{job="longwatch-metrics"}) > 300
        labels: {severity: warning}
        annotations:
          summary: A watch is silent in every watcher.
          description: No watcher has heard of {{ $labels.resource }} for five minutes. Their /readyz says why.

      - alert: LongwatchCRDsMissing
        expr: max by (namespace, job, controller) (longwatch_crds_missing{job="longwatch-metrics"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A controller is idle, because the cluster lacks its CRDs.
          description: The watcher's log names the kinds that {{ $labels.controller }} needs.

      - alert: LongwatchKeysFailing
        expr: max by (namespace, job, controller) (longwatch_keys{job="longwatch-metrics", state="failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Passes keep failing.
          description: "Failing keys: {{ $value }}. `longwatch get {{ $labels.controller }}` shows the errors."

      - alert: LongwatchKeysStalled
        expr: max by (namespace, job, controller) (longwatch_keys{job="longwatch-metrics", state="stalled"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Keys have a problem that a retry cannot solve.
          description: "Stalled keys: {{ $value }}. `longwatch get {{ $labels.controller }}` shows the causes."

      - alert: LongwatchWorkflowsStuck
        expr: max by (namespace, job) (longwatch_workflows_stuck{job="longwatch-metrics"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The workers cannot run the workflows of some keys or operations.
          description: "Stuck workflows: {{ $value }}. `longwatch get` and `longwatch operations` show the causes."

      - alert: LongwatchOperationsFailed
        expr: max by (namespace, job, controller, operation) (longwatch_open_operations{job="longwatch-metrics", state="failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Operations have failed, and may keep others from starting.
          description: "Failed {{ $labels.operation }} operations: {{ $value }}. `longwatch operations --state failed` shows the errors."

      - alert: LongwatchRolloutHalted
        expr: >-
          max by (namespace, job, skyhook_name, compartment_name) (skyhook_rollout_should_stop{job="longwatch-metrics"}) > 0
          or
          max by (namespace, job, nodewright_name, compartment_name) (nodewright_rollout_should_stop{job="longwatch-metrics"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A rollout has stopped after too many failed batches.
          description: >-
            {{ $labels.skyhook_name }}{{ $labels.nodewright_name }} starts no node in the compartment
            {{ $labels.compartment_name }} until its batch state is reset.

      - alert: LongwatchRolloutNodesErroring
        expr: >-
          max by (namespace, job, skyhook_name) (skyhook_node_status_count{job="longwatch-metrics", status="erroring"}) > 0
          or
          max by (namespace, job, nodewright_name) (nodewright_node_status_count{job="longwatch-metrics", status="erroring"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A rollout's packages keep failing on some nodes, which may hold up the rest.
          description: "Erroring nodes of {{ $labels.skyhook_name }}{{ $labels.nodewright_name }}: {{ $value }}."

      - alert: LongwatchClusterUnreachable
        expr: max by (namespace, job, profile) (rate(longwatch_cluster_errors_total{job="longwatch-metrics"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Another cluster does not serve the workers' requests, so its work stands still.
          description: The cluster is {{ $labels.profile }}. `longwatch fleet status` and the workers' log show the cause.

      # The alerts on keys and operations are silent in these cases. NaN is the only value that is not >= 0.
      - alert: LongwatchStatesUnknown
        expr: >-
          max by (namespace, job) (longwatch_states_known{job="longwatch-metrics"}) == 0
          or
          max by (namespace, job) (longwatch_keys{job="longwatch-metrics", state="unknown"}) > 0
          or
          max by (namespace, job) (longwatch_open_operations{job="longwatch-metrics", state="unknown"}) > 0
          or
          max by (namespace, job) (longwatch_workflows_stuck{job="longwatch-metrics"} >= bool 0) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The watchers cannot tell whether keys and operations are healthy.
          description: Their log says if Temporal does not answer a query. Otherwise they may lack the workers' codec.

      - alert: LongwatchWorkflowsLost
        expr: max by (namespace, job, cause) (increase(longwatch_workflow_losses_total{job="longwatch-metrics"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Workflows were lost and started again.
          description: Their keys keep their suspensions and records, and have forgotten all else.

      - alert: LongwatchSlow
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, controller, le)
          (rate(longwatch_pass_delay_seconds_bucket{job="longwatch-metrics"}[10m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Events wait over a minute for a pass.
          description: "{{ $labels.controller }} is behind. There may be too few workers."
