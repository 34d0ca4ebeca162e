# promtool test rules deploy/prometheus/alerts.test.yml
# Each test names every alert that fires, so it also shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: a healthy system, with blips, is quiet
    interval: 1m
    input_series:
      - &ready { series: 'lendstream_ready{instance="w1"}', values: 1x1500 }
      - { series: 'lendstream_ready{instance="w2"}', values: 0x90 }
      - { series: 'up{job="lendstream-worker"}', values: 1x88 0 0 }
      - { series: 'up{job="something-else"}', values: 0x90 }
      - { series: lendstream_last_progress_timestamp_seconds, values: 0+60x90 }
      - { series: 'lendstream_lag_seconds{partition="0"}', values: 1x87 300 200 100 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="0.5"}', values: 0+995x90 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="5"}', values: 0+1000x90 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="+Inf"}', values: 0+1000x90 }
      - { series: 'lendstream_events_total{topic="activity"}', values: 0+1000x90 }
      - { series: 'lendstream_irregular_events_total{kind="dead"}', values: 0+5x90 }
      - { series: 'lendstream_irregular_events_total{kind="late"}', values: 0+500x90 }
      - { series: 'lendstream_irregular_events_total{kind="timed_out"}', values: 7x90 }
      - { series: 'lendstream_events_total{topic="applications"}', values: 0+100x90 }
      - { series: 'lendstream_input_issues_total{field="income"}', values: 0+1x90 }
      - { series: lendstream_rebalances_total, values: 1x80 4x9 }
      - { series: 'lendstream_bundle_info{instance="w1",bundle="a",policy="p"}', values: 1x90 }
      - { series: 'lendstream_bundle_info{instance="w2",bundle="a",policy="p"}', values: 1x90 }
      - { series: 'lendstream_gateway_request_duration_seconds_count{code="200"}', values: 0+100x90 }
      - { series: 'lendstream_gateway_request_duration_seconds_count{code="422"}', values: 0+50x90 }
      - { series: 'lendstream_deliveries_total{status="failed"}', values: 3x90 }
      - { series: 'lendstream_deliveries_total{status="skipped"}', values: 0+5x90 }
      - { series: lendstream_recorded_until_timestamp_seconds, values: -30+60x90 }
      - { series: lendstream_recorder_pending_erasures, values: 1x90 }
      - { series: lendstream_monitor_connected, values: 1x90 }
      - { series: lendstream_monitor_lost_messages_total, values: 0x90 }
      - { series: 'lendstream_monitor_has_reference{bundle="a"}', values: 1x90 }
      - { series: 'lendstream_monitor_drifted{kind="field",name="income"}', values: 0x70 1x19 }
      # Low and miscalibrated, but on too few loans to tell, or from a bundle that no longer serves.
      - { series: 'lendstream_monitor_auc{bundle="a",target="mob6"}', values: 0.55x90 }
      - { series: 'lendstream_monitor_auc_margin{bundle="a",target="mob6"}', values: 0.1x90 }
      - { series: 'lendstream_monitor_auc{bundle="old",target="mob6"}', values: 0.5x90 }
      - { series: 'lendstream_monitor_auc_margin{bundle="old",target="mob6"}', values: 0.01x90 }
      - { series: 'lendstream_monitor_predicted_ratio{bundle="a",target="mob6"}', values: 0.1x90 }
      - { series: 'lendstream_monitor_observed_ratio{bundle="a",target="mob6"}', values: 0.18x90 }
      - { series: 'lendstream_monitor_mature_scores{bundle="a",target="mob6"}', values: 100x90 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 90m, exp_samples: [] }

  - name: every worker is gone
    interval: 1m
    input_series:
      - { series: 'up{job="lendstream-worker"}', values: 0x20 }
      - { series: 'lendstream_monitor_worker_lag_seconds{topic="activity",partition="0"}', values: 0+60x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="LendstreamNoWorkerReady"}', value: 1 }
          - { labels: '{alertname="LendstreamServiceDown"}', value: 1 }
          - { labels: '{alertname="LendstreamLagHigh"}', value: 1 }

  - name: the workers struggle
    interval: 1m
    input_series:
      - *ready
      - { series: lendstream_last_progress_timestamp_seconds, values: 0x30 }
      - { series: 'lendstream_lag_seconds{partition="0"}', values: 90x30 }
      - { series: 'lendstream_monitor_worker_lag_seconds{topic="activity",partition="0"}', values: 95x30 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="1"}', values: 0+90x30 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="5"}', values: 0+100x30 }
      - { series: 'lendstream_score_latency_seconds_bucket{topic="credit-scores",le="+Inf"}', values: 0+100x30 }
      - { series: 'lendstream_events_total{topic="activity"}', values: 0x30 }
      - { series: 'lendstream_irregular_events_total{kind="dead"}', values: 0+50x30 }
      - { series: 'lendstream_irregular_events_total{kind="timed_out"}', values: 0+1x30 }
      - { series: 'lendstream_rebalances_total{instance="w1"}', values: 0+1x30 }
      - { series: 'lendstream_interruptions_total{instance="w2",cause="fenced"}', values: 0+1x30 }
      - { series: 'lendstream_bundle_info{instance="w1",bundle="a",policy="p"}', values: 1x30 }
      - { series: 'lendstream_bundle_info{instance="w2",bundle="a",policy="q"}', values: 1x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="LendstreamWorkerStalled"}', value: 1 }
          - { labels: '{alertname="LendstreamLagHigh"}', value: 1 }
          - { labels: '{alertname="LendstreamScoresSlow"}', value: 1 }
          - { labels: '{alertname="LendstreamDeadLetters"}', value: 1 }
          - { labels: '{alertname="LendstreamFeaturesTimedOut"}', value: 1 }
          - { labels: '{alertname="LendstreamWorkerUnsettled"}', value: 2 }
          - { labels: '{alertname="LendstreamMixedVersions"}', value: 1 }

  - name: one field is broken, across two workers
    interval: 1m
    input_series:
      - *ready
      - { series: 'lendstream_events_total{instance="w1",topic="applications"}', values: 0+50x90 }
      - { series: 'lendstream_events_total{instance="w2",topic="applications"}', values: 0+50x90 }
      - { series: 'lendstream_input_issues_total{instance="w1",field="income"}', values: 0+3x90 }
      - { series: 'lendstream_input_issues_total{instance="w2",field="income"}', values: 0+3x90 }
      - { series: 'lendstream_input_issues_total{instance="w1",field="age"}', values: 0+4x90 }
    promql_expr_test:
      - { expr: *firing, eval_time: 90m, exp_samples: [{ labels: '{alertname="LendstreamInputIssues"}', value: 1 }] }
    alert_rule_test:
      - alertname: LendstreamInputIssues
        eval_time: 90m
        exp_alerts:
          - exp_labels: { field: income, severity: warning }
            exp_annotations: { summary: "Over 5% of applications have an input issue on income." }

  - name: two odd values at a small lender are quiet
    interval: 1m
    input_series:
      - *ready
      - { series: 'lendstream_events_total{topic="applications"}', values: 0x45 10x44 }
      - { series: 'lendstream_input_issues_total{field="income"}', values: 0x45 2x44 }
    promql_expr_test:
      - { expr: *firing, eval_time: 90m, exp_samples: [] }

  - name: the services fail
    interval: 1m
    input_series:
      - *ready
      - { series: 'lendstream_gateway_request_duration_seconds_count{code="200"}', values: 0+100x1500 }
      - { series: 'lendstream_gateway_request_duration_seconds_count{code="503"}', values: 0+5x1500 }
      - { series: 'lendstream_deliveries_total{status="failed"}', values: 0x1490 1x9 }
      - { series: lendstream_recorded_until_timestamp_seconds, values: 0x1500 }
      - { series: lendstream_recorder_pending_erasures, values: 1x1500 }
      - { series: 'lendstream_monitor_has_reference{bundle="a"}', values: 0x1500 }
    promql_expr_test:
      - expr: *firing
        eval_time: 25h
        exp_samples:
          - { labels: '{alertname="LendstreamGatewayFailing"}', value: 1 }
          - { labels: '{alertname="LendstreamDeliveriesFailing"}', value: 1 }
          - { labels: '{alertname="LendstreamRecorderBehind"}', value: 1 }
          - { labels: '{alertname="LendstreamErasureUnfinished"}', value: 1 }
          - { labels: '{alertname="LendstreamMonitorBlind"}', value: 1 }

  - name: the models go stale
    interval: 1m
    input_series:
      - *ready
      - { series: 'lendstream_monitor_has_reference{bundle="a"}', values: 1x90 }
      - { series: 'lendstream_monitor_drifted{kind="field",name="income"}', values: 1x90 }
      - { series: 'lendstream_monitor_drifted{kind="field",name="age"}', values: 0x90 }
      - { series: 'lendstream_monitor_drifted{kind="decisions",name="approval_rate"}', values: 1x90 }
      - { series: 'lendstream_monitor_auc{bundle="a",target="mob6"}', values: 0.55x90 }
      - { series: 'lendstream_monitor_auc_margin{bundle="a",target="mob6"}', values: 0.02x90 }
      - { series: 'lendstream_monitor_predicted_ratio{bundle="a",target="mob6"}', values: 0.1x90 }
      - { series: 'lendstream_monitor_observed_ratio{bundle="a",target="mob6"}', values: 0.18x90 }
      - { series: 'lendstream_monitor_mature_scores{bundle="a",target="mob6"}', values: 5000x90 }
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="LendstreamDrift"}', value: 1 }
          - { labels: '{alertname="LendstreamApprovalRateChanged"}', value: 1 }
          - { labels: '{alertname="LendstreamAccuracyLow"}', value: 1 }
          - { labels: '{alertname="LendstreamMiscalibrated"}', value: 1 }
