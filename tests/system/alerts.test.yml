# For `promtool test rules`. Each case has a series that must fire beside one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'reach_deliveries_total{agent="broken", outcome="agent_error"}', values: 0+10x20}
      - {series: 'reach_deliveries_total{agent="broken", outcome="ok"}', values: 0+10x20}
      - {series: 'reach_deliveries_total{agent="misused", outcome="payload_invalid"}', values: 0+50x20}
      - {series: 'reach_deliveries_total{agent="fine", outcome="agent_error"}', values: 0+1x20}
      - {series: 'reach_deliveries_total{agent="fine", outcome="ok"}', values: 0+50x20}
      - {series: 'reach_registry_agents{state="unreachable"}', values: 1 0x12 1x3 0x5}
      - {series: 'reach_calls_total{agent="gone", outcome="agent_expired"}', values: 0+1x20}
      - {series: 'reach_calls_total{agent="restarted", outcome="agent_unreachable"}', values: 0x5 9x15}
    alert_rule_test:
      - {alertname: ReachAgentUnreachable, eval_time: 1m, exp_alerts: []}
      - alertname: ReachAgentGone
        eval_time: 12m
        exp_alerts:
          - exp_labels: {agent: gone, severity: warning}
            exp_annotations: {summary: "Calls keep coming for gone, which is not there."}
      - alertname: ReachAgentFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {agent: broken, severity: warning}
            exp_annotations: {summary: Over a quarter of the calls to broken fail. See `reach calls --failed --agent broken`.}
      - alertname: ReachAgentUnreachable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: An agent is registered but does not answer. See `reach agents`.}

  - interval: 1m
    input_series:
      - {series: 'reach_task_queue_depth{agent="swamped", instance="a"}', values: 100+20x60}
      - {series: 'reach_task_queue_depth{agent="swamped", instance="b"}', values: 100+20x60}
      - {series: 'reach_task_queue_depth{agent="draining"}', values: 9000-100x60}
      - {series: 'reach_task_queue_depth{agent="small"}', values: 0+1x60}
      - {series: 'reach_job_queue_depth{queue="gpu"}', values: 5+1x60}
      - {series: 'reach_job_queue_oldest_age_seconds{queue="gpu"}', values: 3600+60x60}
      - {series: 'reach_job_queue_depth{queue="sweep"}', values: 500-5x60}
      - {series: 'reach_job_queue_oldest_age_seconds{queue="sweep"}', values: 3600+60x60}
    alert_rule_test:
      - alertname: ReachTaskBacklogGrowing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {agent: swamped, severity: warning}
            exp_annotations: {summary: Tasks for swamped come faster than it finishes them.}
      - alertname: ReachJobBacklogGrowing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {queue: gpu, severity: warning}
            exp_annotations: {summary: Jobs of the queue "gpu" come faster than they start. `reach job list --status queued` says why.}

  - interval: 1m
    input_series:
      - {series: 'reach_broker_connected{instance="cut"}', values: 1 1 0x10}
      - {series: 'reach_broker_connected{instance="blip"}', values: 1x4 0 1x5}
      - {series: 'up{job="reach", instance="gone"}', values: 1 0x10}
      - {series: 'up{job="other", instance="foreign"}', values: 0x10}
    alert_rule_test:
      - alertname: ReachBrokerLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: cut, severity: critical}
            exp_annotations: {summary: The sidecar cut has no connection to NATS.}
      - alertname: ReachSidecarDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: gone, job: reach, severity: critical}
            exp_annotations: {summary: The sidecar gone cannot be scraped.}

  - interval: 1m
    input_series:
      - {series: 'reach_storage_fill_ratio{instance="a"}', values: 0.75x10}
      - {series: 'reach_storage_fill_ratio{instance="b"}', values: NaN NaN NaN NaN NaN NaN NaN NaN NaN}
      - {series: reach_job_storage_fill_ratio, values: 0.5x10}
    alert_rule_test:
      - alertname: ReachStorageFilling
        eval_time: 8m
        exp_alerts:
          - exp_labels: {store: tasks, severity: warning}
            exp_annotations: {summary: The storage for tasks is over 70% full. New work is refused from 80%.}
