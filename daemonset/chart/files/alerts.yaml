# The chart's PodMonitor gives the labels `job` and `node` that these rules use.
#
# A counter first appears with its first event, which increase() does not see, so a new series counts too.
groups:
  - name: lastcall
    rules:
      - alert: LastcallAbsent
        expr: absent(up{job="lastcall"} == 1)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: No lastcall agent answers, so nodes may be terminated without a drain.

      - alert: LastcallNotReady
        expr: up{job="lastcall"} == 0 or lastcall_ready == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.node }} is down, or is not watching its Node and its pods.

      - alert: LastcallCheckFailed
        expr: lastcall_checks_failed > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A start-up check failed on {{ $labels.node }}.
          description: Run `lastcall check` there, and fix what it names. This clears within 8 minutes of that.

      - alert: LastcallGateNotReached
        # The second part is for a gate that has no pod left. It ends a day after the gate is turned off.
        expr: |
          max(lastcall_gate_reached) == 0
          or (max(max_over_time(up{job="lastcall-gate"}[1d])) unless max(lastcall_gate_reached))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The API server does not reach lastcall's gate, so other drainers evict pods before they are replaced.
          description: "`lastcall check` says what to look at."

      - alert: LastcallGateFailing
        expr: rate(lastcall_gate_call_failures_total[10m]) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "The gate's {{ $labels.operation }} keeps failing, so some evictions are not held."

      - alert: LastcallLoadBalancerDenied
        expr: max by (name) (lastcall_load_balancer_denied) > 0
        labels:
          severity: warning
        annotations:
          summary: "The IAM policy does not let lastcall deregister from {{ $labels.name }}, so a drain would stall there."
          description: "`lastcall iam-policy` prints a policy that covers it."

      - alert: LastcallGroupWithoutHook
        expr: max by (name) (lastcall_auto_scaling_group_without_hook) > 0
        labels:
          severity: warning
        annotations:
          summary: "The Auto Scaling group {{ $labels.name }} has no hook of lastcall's, so its scale-in does not wait for a drain."
          description: "`lastcall setup` adds one. If it is meant to have none, tag it lastcall/skip=true."

      - alert: LastcallCallsFailing
        expr: rate(lastcall_call_failures_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.operation }} keeps failing on {{ $labels.node }}."

      - alert: LastcallDrainSlow
        expr: time() - (lastcall_drain_start_time_seconds > 0) > 15 * 60
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} has been draining for {{ $value | humanizeDuration }}."
          description: "`lastcall status {{ $labels.node }}` shows what it waits for."

      - alert: LastcallDrainCutShort
        expr: |
          increase(lastcall_events_total{reason=~"DeadlineReached|ForcedDeletion|FloorGaveWay"}[15m]) > 0
          or (lastcall_events_total{reason=~"DeadlineReached|ForcedDeletion|FloorGaveWay"} unless lastcall_events_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: A drain of {{ $labels.node }} ran out of time ({{ $labels.reason }}), and may have dropped requests.

      - alert: LastcallAppDown
        # The node goes soon after its drain, and its series with it.
        expr: max_over_time(lastcall_drain_apps_hurt{harm="down"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The drain of {{ $labels.node }} left an app with no ready pod.
          description: "`lastcall history {{ $labels.node }}` names it."

      - alert: LastcallPaused
        expr: max by (scope) (lastcall_paused) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: lastcall has been paused for over an hour ({{ $labels.scope }}), so drains wait.
          description: "`lastcall status` shows what is paused, and `lastcall resume --all` ends it."

      - alert: LastcallNodeWithoutAgent
        expr: |
          increase(lastcall_events_total{reason="NoAgent"}[15m]) > 0
          or (lastcall_events_total{reason="NoAgent"} unless lastcall_events_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: A node is being terminated, and has no agent to drain it.
          description: "`kubectl get events --field-selector reason=NoAgent` names it."
