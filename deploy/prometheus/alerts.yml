# Each alert has a section of its name in the runbook, at the end of docs/operations.md.
groups:
  - name: lendstream-scoring
    rules:
      - alert: LendstreamNoWorkerReady
        expr: absent(lendstream_ready{job!="lendstream-ingest"} == 1)
        for: 3m
        labels: { severity: critical }
        annotations: { summary: "No worker is scoring." }
      - alert: LendstreamWorkerStalled
        expr: time() - lendstream_last_progress_timestamp_seconds > 120
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Worker {{ $labels.instance }} makes no progress." }
      - alert: LendstreamLagHigh
        # The monitor's figure stands when the worker is gone.
        expr: >-
          max by (partition) (lendstream_lag_seconds) > 60
          or max by (partition) (lendstream_monitor_worker_lag_seconds) > 60
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Partition {{ $labels.partition }} is over a minute behind." }
      - alert: LendstreamScoresSlow
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(lendstream_score_latency_seconds_bucket{topic="credit-scores"}[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 1% of credit scores take more than a second." }
      - alert: LendstreamDeadLetters
        expr: >-
          sum(rate(lendstream_irregular_events_total{kind="dead"}[10m])) > 0.01 * sum(rate(lendstream_events_total[10m]))
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 1% of messages become dead letters." }
      - alert: LendstreamInputIssues
        # Sound traffic has a few odd values too, so both the share and the number must be high.
        expr: >-
          (sum by (field) (increase(lendstream_input_issues_total[1h])) >= 5)
          > on () group_left () 0.05 * sum(increase(lendstream_events_total{topic="applications"}[1h]))
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 5% of applications have an input issue on {{ $labels.field }}." }
      - alert: LendstreamFeaturesTimedOut
        expr: sum(rate(lendstream_irregular_events_total{kind="timed_out"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Applications are scored without their shared-entity features." }
      - alert: LendstreamWorkerUnsettled
        expr: >-
          increase(lendstream_rebalances_total[15m]) > 10
          or sum without (cause) (increase(lendstream_interruptions_total[15m])) > 10
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Worker {{ $labels.instance }} keeps losing its partitions or its transactions." }
      - alert: LendstreamMixedVersions
        expr: count(count by (bundle, policy) (lendstream_bundle_info)) > 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The workers disagree on the bundle or the policy." }

  - name: lendstream-services
    rules:
      - alert: LendstreamServiceDown
        expr: up{job=~"lendstream-.+"} == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }} at {{ $labels.instance }} does not answer." }
      - alert: LendstreamGatewayFailing
        expr: >-
          sum(rate(lendstream_gateway_request_duration_seconds_count{code=~"5.."}[5m]))
          > 0.01 * sum(rate(lendstream_gateway_request_duration_seconds_count[5m]))
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Over 1% of the gateway's requests fail." }
      - alert: LendstreamDeliveriesFailing
        expr: sum(increase(lendstream_deliveries_total{status="failed"}[15m])) > 0 or max(lendstream_webhook_gone) > 0
        labels: { severity: warning }
        annotations: { summary: "Interventions could not be delivered." }
      - alert: LendstreamRecorderBehind
        expr: time() - lendstream_recorded_until_timestamp_seconds > 900
        for: 15m
        labels: { severity: critical }
        annotations: { summary: "The recorded history is over 15 minutes old." }
      - alert: LendstreamErasureUnfinished
        expr: lendstream_recorder_pending_erasures > 0
        for: 1d
        labels: { severity: warning }
        annotations: { summary: "An erased person's rows have stayed in the history for a day." }
      - alert: LendstreamMonitorBlind
        expr: >-
          min(lendstream_monitor_connected) == 0
          or min(lendstream_monitor_has_reference) == 0
          or sum(lendstream_monitor_lost_messages_total) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The monitor lacks Kafka, the serving bundle or some messages." }

  - name: lendstream-models
    rules:
      - alert: LendstreamDrift
        expr: max by (kind, name) (lendstream_monitor_drifted{kind!="decisions"}) == 1
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.kind }} {{ $labels.name }} has drifted from training." }
      - alert: LendstreamApprovalRateChanged
        expr: max(lendstream_monitor_drifted{kind="decisions"}) == 1
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "The approval rate has changed by five points or more." }
      - alert: LendstreamAccuracyLow
        # Only the serving bundle, and only if the whole interval is low.
        expr: >-
          max by (bundle, target) (lendstream_monitor_auc{target=~"mob.+"} + lendstream_monitor_auc_margin) < 0.6
          and on (bundle) lendstream_monitor_has_reference
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "The live AUC of {{ $labels.target }} is under 0.6." }
      - alert: LendstreamMiscalibrated
        # Off by a quarter of the predicted rate, and by three standard errors on top of that.
        expr: >-
          max by (bundle, target) (
            abs(lendstream_monitor_observed_ratio{target=~"mob.+"} - lendstream_monitor_predicted_ratio)
            > 0.25 * lendstream_monitor_predicted_ratio
              + 3 * sqrt(lendstream_monitor_predicted_ratio / lendstream_monitor_mature_scores)
          ) and on (bundle) lendstream_monitor_has_reference
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "The observed rate of {{ $labels.target }} is far from the predicted one." }
