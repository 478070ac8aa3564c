# Every sidecar reports the mesh's queues and storage, so those rules take the maximum and not the sum.
groups:
  - name: agent-reach
    rules:
      # At the agent's own sidecar, which also sees tasks. Calls that the sidecar refuses do not count.
      - alert: ReachAgentFailing
        expr: |
          sum by (agent) (rate(reach_deliveries_total{outcome=~"agent_error|agent_unreachable|connection_lost|deadline_exceeded"}[5m]))
            / sum by (agent) (rate(reach_deliveries_total[5m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the calls to {{ $labels.agent }} fail. See `reach calls --failed --agent {{ $labels.agent }}`.

      - alert: ReachAgentUnreachable
        expr: max(reach_registry_agents{state="unreachable"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An agent is registered but does not answer. See `reach agents`.

      # Once its lease has ended, only its callers notice.
      - alert: ReachAgentGone
        expr: sum by (agent) (rate(reach_calls_total{outcome=~"agent_expired|agent_unreachable"}[5m])) > 0
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: Calls keep coming for {{ $labels.agent }}, which is not there.

      - alert: ReachTaskBacklogGrowing
        expr: |
          max by (agent) (reach_task_queue_depth) > 100
            and max by (agent) (deriv(reach_task_queue_depth[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Tasks for {{ $labels.agent }} come faster than it finishes them.

      - alert: ReachJobBacklogGrowing
        expr: |
          max by (queue) (reach_job_queue_oldest_age_seconds) > 3600
            and max by (queue) (deriv(reach_job_queue_depth[1h])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs of the queue "{{ $labels.queue }}" come faster than they start. `reach job list --status queued` says why.

      - alert: ReachBrokerLost
        expr: reach_broker_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The sidecar {{ $labels.instance }} has no connection to NATS.

      - alert: ReachSidecarDown
        expr: up{job="reach"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The sidecar {{ $labels.instance }} cannot be scraped.

      # A sidecar that cannot ask NATS reports NaN, which the comparison drops.
      - alert: ReachStorageFilling
        expr: |
          label_replace(max(reach_storage_fill_ratio > 0.7), "store", "tasks", "", "")
            or label_replace(max(reach_job_storage_fill_ratio > 0.7), "store", "jobs", "", "")
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The storage for {{ $labels.store }} is over 70% full. New work is refused from 80%.
