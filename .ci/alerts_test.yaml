rule_files: [../daemonset/alerts.yaml]

tests:
  - name: a healthy agent that has finished a drain raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="lastcall"}', values: 1+0x30}
      - {series: lastcall_ready, values: 1+0x30}
      - {series: 'up{job="lastcall-gate"}', values: 1+0x30}
      - {series: lastcall_gate_reached, values: 1+0x30}
      - {series: lastcall_checks_failed, values: 0+0x30}
      - {series: lastcall_drain_start_time_seconds, values: 0+0x30}
      - {series: 'lastcall_call_failures_total{operation="poll_imds"}', values: 3+0x30}
      - {series: 'lastcall_events_total{reason="Drained"}', values: _x25 1+0x5}
      - {series: 'lastcall_events_total{reason="ForcedDeletion"}', values: 1+0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert, even from a counter's first sample
    interval: 1m
    input_series:
      - {series: 'up{job="lastcall"}', values: 0+0x30}
      - {series: lastcall_checks_failed, values: 1+0x30}
      - {series: lastcall_gate_reached, values: 0+0x30}
      - {series: 'lastcall_gate_call_failures_total{operation="probe"}', values: 0+1x30}
      - {series: lastcall_drain_start_time_seconds, values: 60+0x30}
      - {series: 'lastcall_load_balancer_denied{name="web"}', values: 1+0x30}
      - {series: 'lastcall_auto_scaling_group_without_hook{name="late"}', values: 1+0x30}
      - {series: 'lastcall_drain_apps_hurt{harm="down"}', values: 0+0x20 1 stale}
      - {series: 'lastcall_call_failures_total{operation="poll_imds"}', values: 0+1x30}
      - {series: 'lastcall_events_total{reason="ForcedDeletion"}', values: _x25 1+0x5}
      - {series: 'lastcall_events_total{reason="NoAgent"}', values: 1+0x25 2+0x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LastcallAbsent"}', value: 1}
          - {labels: '{alertname="LastcallNotReady"}', value: 1}
          - {labels: '{alertname="LastcallCheckFailed"}', value: 1}
          - {labels: '{alertname="LastcallGateNotReached"}', value: 1}
          - {labels: '{alertname="LastcallGateFailing"}', value: 1}
          - {labels: '{alertname="LastcallGroupWithoutHook"}', value: 1}
          - {labels: '{alertname="LastcallCallsFailing"}', value: 1}
          - {labels: '{alertname="LastcallLoadBalancerDenied"}', value: 1}
          - {labels: '{alertname="LastcallDrainSlow"}', value: 1}
          - {labels: '{alertname="LastcallDrainCutShort"}', value: 1}
          - {labels: '{alertname="LastcallNodeWithoutAgent"}', value: 1}
          - {labels: '{alertname="LastcallAppDown"}', value: 1}

  - name: a gate whose pods have all gone is not reached either
    interval: 1m
    input_series:
      - {series: 'up{job="lastcall"}', values: 1+0x30}
      - {series: 'up{job="lastcall-gate"}', values: 1+0x5 stale}
      - {series: lastcall_gate_reached, values: 1+0x5 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LastcallGateNotReached"}', value: 1}

  - name: a pause is taken for forgotten after an hour
    interval: 1m
    input_series:
      - {series: 'up{job="lastcall"}', values: 1+0x70}
      - {series: 'lastcall_paused{scope="cluster"}', values: 1+0x70}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="LastcallPaused"}', value: 1}
