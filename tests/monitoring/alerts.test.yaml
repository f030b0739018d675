# For `promtool test rules`. A series such as 0+0x9 1+0x60 is 0 for ten minutes, and then 1 for an hour.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy instance, a short bout of failures and another instance's trouble raise nothing
    interval: 1m
    input_series:
      - {series: 'longwatch_passes_total{job="longwatch-metrics", instance="worker"}', values: 0+0x60}
      - {series: 'longwatch_events_total{job="longwatch-metrics", instance="a"}', values: 0+0x60}
      - {series: 'longwatch_ready{job="longwatch-metrics", instance="a"}', values: 1+0x60}
      - {series: 'longwatch_crds_missing{job="longwatch-metrics", instance="a"}', values: 0+0x60}
      - {series: 'longwatch_workflow_losses_total{job="longwatch-metrics", instance="a"}', values: 3+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", state="idle"}', values: 9+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", state="unknown"}', values: 0+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", state="stalled"}', values: 0+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", state="failing"}', values: 1+0x10 0+0x50}
      - {series: 'longwatch_keys{job="other", state="failing"}', values: 1+0x60}
      - {series: 'longwatch_open_operations{job="longwatch-metrics", state="running"}', values: 3+0x60}
      - {series: 'longwatch_open_operations{job="longwatch-metrics", state="failed"}', values: 0+0x60}
      - {series: 'skyhook_rollout_should_stop{job="longwatch-metrics"}', values: 0+0x60}
      - {series: 'nodewright_rollout_should_stop{job="longwatch-metrics"}', values: 0+0x60}
      - {series: 'skyhook_node_status_count{job="longwatch-metrics", status="complete"}', values: 5+0x60}
      - {series: 'longwatch_pass_delay_seconds_bucket{job="longwatch-metrics", le="60"}', values: 0+9x60}
      - {series: 'longwatch_pass_delay_seconds_bucket{job="longwatch-metrics", le="+Inf"}', values: 0+9x60}
      # One watcher is enough.
      - {series: 'longwatch_states_known{job="longwatch-metrics", instance="a"}', values: 1+0x60}
      - {series: 'longwatch_states_known{job="longwatch-metrics", instance="b"}', values: 0+0x60}
      - {series: 'longwatch_watch_age_seconds{job="longwatch-metrics", instance="a"}', values: 30+0x60}
      - {series: 'longwatch_watch_age_seconds{job="longwatch-metrics", instance="b"}', values: 0+60x60}
      - {series: 'longwatch_workflows_stuck{job="longwatch-metrics", instance="a"}', values: 0+0x60}
      - {series: 'longwatch_workflows_stuck{job="longwatch-metrics", instance="b"}', values: NaN+0x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: a worker waits for another Temporal for longer than a takeover
    interval: 1m
    input_series:
      - {series: 'longwatch_worker_blocked{job="longwatch-metrics", cause="another_temporal"}', values: 1+0x20}
      - {series: 'longwatch_worker_blocked{job="longwatch-metrics", cause="no_records"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: LongwatchWorkerBlocked, eval_time: 4m}
      - alertname: LongwatchWorkerBlocked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: longwatch-metrics, cause: another_temporal}
            exp_annotations:
              summary: Another Temporal drives this instance, or its workers cannot keep records.
              description: The workers' log and `longwatch get` say more about another_temporal.

  - name: the processes go away, while those of another instance stay
    interval: 1m
    input_series:
      - {series: 'longwatch_passes_total{job="longwatch-metrics"}', values: 0+0x9 stale}
      - {series: 'longwatch_events_total{job="longwatch-metrics"}', values: 0+0x19 stale}
      - {series: 'longwatch_passes_total{job="other"}', values: 0+0x60}
      - {series: 'longwatch_events_total{job="other"}', values: 0+0x60}
    alert_rule_test:
      - {alertname: LongwatchNoWorker, eval_time: 14m}
      - alertname: LongwatchNoWorker
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: longwatch-metrics}
            exp_annotations:
              summary: No Longwatch worker is running.
              description: Wake-ups wait in Temporal, and operations make no progress. Check the worker's pods.
      - {alertname: LongwatchNoWatcher, eval_time: 24m}
      - alertname: LongwatchNoWatcher
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: longwatch-metrics}
            exp_annotations:
              summary: No Longwatch watcher is running.
              description: Changes in the cluster go unseen, and keys are not counted. Check the watcher's pods.

  - name: keys and operations that two watchers report raise one alert, and count once
    interval: 1m
    input_series:
      - {series: 'longwatch_keys{job="longwatch-metrics", instance="a", controller="surge", state="failing"}', values: 2+0x39 0+0x9}
      - {series: 'longwatch_keys{job="longwatch-metrics", instance="b", controller="surge", state="failing"}', values: 2+0x9 stale}
      - {series: 'longwatch_keys{job="longwatch-metrics", instance="a", controller="cordon", state="stalled"}', values: 1+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", instance="b", controller="cordon", state="stalled"}', values: 1+0x60}
      - {series: 'longwatch_workflows_stuck{job="longwatch-metrics", instance="a"}', values: 4+0x60}
      - {series: 'longwatch_workflows_stuck{job="longwatch-metrics", instance="b"}', values: NaN+0x60}
      - {series: 'longwatch_open_operations{job="longwatch-metrics", instance="a", controller="kernel", operation="Upgrade", state="failed"}', values: 3+0x60}
      - {series: 'longwatch_open_operations{job="longwatch-metrics", instance="b", controller="kernel", operation="Upgrade", state="failed"}', values: 3+0x60}
    alert_rule_test:
      - {alertname: LongwatchKeysFailing, eval_time: 14m}
      - alertname: LongwatchKeysFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, controller: surge}
            exp_annotations:
              summary: Passes keep failing.
              description: "Failing keys: 2. `longwatch get surge` shows the errors."
      - {alertname: LongwatchKeysFailing, eval_time: 40m}
      - {alertname: LongwatchKeysStalled, eval_time: 29m}
      - alertname: LongwatchKeysStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, controller: cordon}
            exp_annotations:
              summary: Keys have a problem that a retry cannot solve.
              description: "Stalled keys: 1. `longwatch get cordon` shows the causes."
      - {alertname: LongwatchWorkflowsStuck, eval_time: 4m}
      - alertname: LongwatchWorkflowsStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: longwatch-metrics}
            exp_annotations:
              summary: The workers cannot run the workflows of some keys or operations.
              description: "Stuck workflows: 4. `longwatch get` and `longwatch operations` show the causes."
      - {alertname: LongwatchOperationsFailed, eval_time: 4m}
      - alertname: LongwatchOperationsFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, controller: kernel, operation: Upgrade}
            exp_annotations:
              summary: Operations have failed, and may keep others from starting.
              description: "Failed Upgrade operations: 3. `longwatch operations --state failed` shows the errors."

  - name: rollouts of both kinds halt, and the alert lasts when another worker takes over
    interval: 1m
    input_series:
      - {series: 'skyhook_rollout_should_stop{job="longwatch-metrics", instance="a", skyhook_name="old", compartment_name="gpu"}', values: 1+0x9 stale}
      - {series: 'skyhook_rollout_should_stop{job="longwatch-metrics", instance="b", skyhook_name="old", compartment_name="gpu"}', values: _x9 1+0x10 0+0x10}
      - {series: 'nodewright_rollout_should_stop{job="longwatch-metrics", nodewright_name="new", compartment_name="cpu"}', values: 1+0x19 0+0x10}
      - {series: 'skyhook_node_status_count{job="longwatch-metrics", skyhook_name="old", status="erroring"}', values: 1+0x60}
      - {series: 'nodewright_node_status_count{job="longwatch-metrics", nodewright_name="new", status="erroring"}', values: 2+0x60}
    alert_rule_test:
      - {alertname: LongwatchRolloutHalted, eval_time: 1m}
      - alertname: LongwatchRolloutHalted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, skyhook_name: old, compartment_name: gpu}
            exp_annotations:
              summary: A rollout has stopped after too many failed batches.
              description: old starts no node in the compartment gpu until its batch state is reset.
          - exp_labels: {severity: warning, job: longwatch-metrics, nodewright_name: new, compartment_name: cpu}
            exp_annotations:
              summary: A rollout has stopped after too many failed batches.
              description: new starts no node in the compartment cpu until its batch state is reset.
      - {alertname: LongwatchRolloutHalted, eval_time: 20m}
      - {alertname: LongwatchRolloutNodesErroring, eval_time: 29m}
      - alertname: LongwatchRolloutNodesErroring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, skyhook_name: old}
            exp_annotations:
              summary: A rollout's packages keep failing on some nodes, which may hold up the rest.
              description: "Erroring nodes of old: 1."
          - exp_labels: {severity: warning, job: longwatch-metrics, nodewright_name: new}
            exp_annotations:
              summary: A rollout's packages keep failing on some nodes, which may hold up the rest.
              description: "Erroring nodes of new: 2."

  - name: each way of not knowing raises the alert
    interval: 1m
    input_series:
      - {series: 'longwatch_states_known{job="longwatch-metrics", namespace="uncounted"}', values: 0+0x60}
      - {series: 'longwatch_keys{job="longwatch-metrics", namespace="keys", state="unknown"}', values: 1+0x60}
      - {series: 'longwatch_open_operations{job="longwatch-metrics", namespace="operations", state="unknown"}', values: 1+0x60}
      - {series: 'longwatch_workflows_stuck{job="longwatch-metrics", namespace="stuck"}', values: NaN+0x60}
    alert_rule_test:
      - {alertname: LongwatchStatesUnknown, eval_time: 9m}
      - alertname: LongwatchStatesUnknown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, namespace: uncounted}
            exp_annotations: &unknown
              summary: The watchers cannot tell whether keys and operations are healthy.
              description: Their log says if Temporal does not answer a query. Otherwise they may lack the workers' codec.
          - {exp_labels: {severity: warning, job: longwatch-metrics, namespace: keys}, exp_annotations: *unknown}
          - {exp_labels: {severity: warning, job: longwatch-metrics, namespace: operations}, exp_annotations: *unknown}
          - {exp_labels: {severity: warning, job: longwatch-metrics, namespace: stuck}, exp_annotations: *unknown}

  - name: trouble in the processes
    interval: 1m
    input_series:
      - {series: 'longwatch_ready{job="longwatch-metrics", instance="a"}', values: 0+0x60}
      - {series: 'longwatch_watch_age_seconds{job="longwatch-metrics", resource="pods"}', values: 0+60x60}
      - {series: 'longwatch_crds_missing{job="longwatch-metrics", controller="surge"}', values: 1+0x60}
      - {series: 'longwatch_workflow_losses_total{job="longwatch-metrics", cause="terminated"}', values: 0+0x9 1+0x50}
      - {series: 'longwatch_pass_delay_seconds_bucket{job="longwatch-metrics", controller="surge", le="60"}', values: 0+1x60}
      - {series: 'longwatch_pass_delay_seconds_bucket{job="longwatch-metrics", controller="surge", le="300"}', values: 0+9x60}
      - {series: 'longwatch_pass_delay_seconds_bucket{job="longwatch-metrics", controller="surge", le="+Inf"}', values: 0+9x60}
    alert_rule_test:
      - alertname: LongwatchNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, instance: a}
            exp_annotations: {summary: A Longwatch process is not ready., description: The /readyz of a says why.}
      - alertname: LongwatchWatchSilent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, resource: pods}
            exp_annotations:
              summary: A watch is silent in every watcher.
              description: No watcher has heard of pods for five minutes. Their /readyz says why.
      - alertname: LongwatchCRDsMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, controller: surge}
            exp_annotations:
              summary: A controller is idle, because the cluster lacks its CRDs.
              description: The watcher's log names the kinds that surge needs.
      - alertname: LongwatchWorkflowsLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, cause: terminated}
            exp_annotations:
              summary: Workflows were lost and started again.
              description: Their keys keep their suspensions and records, and have forgotten all else.
      - {alertname: LongwatchWorkflowsLost, eval_time: 45m}
      - alertname: LongwatchSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, controller: surge}
            exp_annotations:
              summary: Events wait over a minute for a pass.
              description: surge is behind. There may be too few workers.

  - name: a cluster that is out of reach for long, and one that soon comes back
    interval: 1m
    input_series:
      - {series: 'longwatch_cluster_errors_total{job="longwatch-metrics", profile="fleet/east"}', values: 0+2x30}
      - {series: 'longwatch_cluster_errors_total{job="longwatch-metrics", profile="fleet/west"}', values: 0+2x5 10+0x25}
    alert_rule_test:
      - alertname: LongwatchClusterUnreachable
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: longwatch-metrics, profile: fleet/east}
            exp_annotations:
              summary: Another cluster does not serve the workers' requests, so its work stands still.
              description: The cluster is fleet/east. `longwatch fleet status` and the workers' log show the cause.
