groups:
  - name: seqserve-service
    rules:
      # Our targets are known by their metrics: a job may have any name, and hold other programs.
      - record: instance:seqserve_up
        expr: up and on (job, instance) last_over_time(seqserve_workers[1d])

      - alert: SeqserveDown
        expr: instance:seqserve_up == 0 or absent(instance:seqserve_up)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: '{{ or $labels.instance "The service" }} cannot be scraped.'

      - alert: SeqserveNoModel
        expr: seqserve_workers unless on (job, instance) seqserve_model_info
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no model loaded."

      - alert: SeqserveErrors
        expr: |
          sum by (model) (rate(seqserve_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(seqserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ or $labels.model "the service" }} fail or time out.'

      - alert: SeqserveOverloaded
        expr: |
          sum by (model) (rate(seqserve_requests_total{status="429"}[5m]))
            / sum by (model) (rate(seqserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ or $labels.model "the service" }} are refused. Add replicas.'

      - alert: SeqserveSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(seqserve_request_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 of {{ $labels.model }} is over 1 s."

      - alert: SeqserveSaturated
        expr: |
          sum by (instance) (rate(seqserve_compute_seconds_sum[5m]))
            / sum by (instance) (seqserve_workers) > 0.85
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The workers of {{ $labels.instance }} compute {{ $value | humanizePercentage }} of the time."

      - alert: SeqserveWorkerCrashed
        expr: increase(seqserve_worker_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A worker of {{ $labels.instance }} was replaced. Check the log and the memory limit."

  - name: seqserve-models
    rules:
      # The second half catches a failure from before the first scrape, which shows no increase.
      - alert: SeqserveLoadFailed
        expr: |
          sum by (model) (
            increase(seqserve_model_loads_total{result="failed"}[15m]) > 0
              or (seqserve_model_loads_total{result="failed"} > 0
                unless seqserve_model_loads_total offset 15m)
          )
        labels: { severity: warning }
        annotations:
          summary: "A version of {{ $labels.model }} did not load. The log says why."

      # The wait lets a job train and then promote. It ends when a later version goes live.
      - alert: SeqserveVersionHeld
        expr: max by (model) (seqserve_held_versions) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} new version(s) of {{ $labels.model }} are held back. `seqserve info` says why."

      - alert: SeqserveMixedVersions
        expr: count by (model) (count by (model, version) (seqserve_model_info)) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests are answered by {{ $value }} versions of {{ $labels.model }}."

      - alert: SeqservePortableGraph
        expr: count by (instance) (seqserve_model_info{device="cpu", kernels="stock"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The native kernels did not load on {{ $labels.instance }}, so models run slower."

      - alert: SeqserveInputDrift
        expr: |
          histogram_quantile(0.5, sum by (model, le) (rate(seqserve_input_drift_bucket[30m]))) > 3
            and sum by (model) (increase(seqserve_input_drift_count[30m])) >= 100
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Most inputs of {{ $labels.model }} lie over 3 standard deviations from its training data."

      - alert: SeqserveNovelInputs
        expr: |
          sum by (model) (increase(seqserve_novel_items_total[30m]))
            / (sum by (model) (increase(seqserve_novelty_checks_total[30m])) >= 100) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the inputs of {{ $labels.model }} are unlike its training data."

      - record: model_label:seqserve_predictions:share1h
        expr: |
          sum by (model, label) (increase(seqserve_predictions_total[1h]))
            / on (model) group_left () (sum by (model) (increase(seqserve_predictions_total[1h])) >= 200)

      # The share of the answers that moved to other classes. A class may be new since yesterday.
      - alert: SeqserveClassMixShifted
        expr: |
          (
            sum by (model) (clamp_min(
              (model_label:seqserve_predictions:share1h - model_label:seqserve_predictions:share1h offset 1d)
                or model_label:seqserve_predictions:share1h,
              0
            )) > 0.25
          ) and on (model) model_label:seqserve_predictions:share1h offset 1d
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.model }} moved to other classes since yesterday."

  - name: seqserve-live-accuracy
    rules:
      # Every replica reads the same record. A version counts if it has enough actuals, and is
      # served or has answered in the last hour.
      - record: model_version_score:seqserve_live_score:judged
        expr: |
          max by (model, version, score) (seqserve_live_score)
            and on (model, version) seqserve_live_pairs >= 50
            and on (model, version) (
              seqserve_model_info or seqserve_canary_info
                or (seqserve_requests_total > 0 unless seqserve_requests_total == seqserve_requests_total offset 1h)
            )

      - alert: SeqserveAccuracyDecayed
        expr: |
          model_version_score:seqserve_live_score:judged{score="accuracy"}
              < max by (model, version, score) (seqserve_validation_score) - 0.1
            or model_version_score:seqserve_live_score:judged{score=~"wape|rmse"}
              > max by (model, version, score) (seqserve_validation_score) * 1.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The live {{ $labels.score }} of {{ $labels.model }} version {{ $labels.version }} is much worse than in validation."

      - alert: SeqserveWorseThanBaseline
        expr: |
          model_version_score:seqserve_live_score:judged{score="accuracy"}
              < max by (model, version, score) (seqserve_baseline_score) - 0.1
            or model_version_score:seqserve_live_score:judged{score="mae"}
              > min by (model, version, score) (seqserve_baseline_score) * 1.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} loses to a simple baseline in live {{ $labels.score }}."

      - alert: SeqserveWorseThanOtherVersion
        expr: |
          model_version_score:seqserve_live_score:judged{score="accuracy"}
              < on (model, score) group_left () max by (model, score) (model_version_score:seqserve_live_score:judged) - 0.1
            or model_version_score:seqserve_live_score:judged{score=~"mase|rmse"}
              > on (model, score) group_left () min by (model, score) (model_version_score:seqserve_live_score:judged) * 1.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} loses to another version in live {{ $labels.score }}."

      - alert: SeqserveRecordFailing
        expr: increase(seqserve_record_failures_total[2m]) > 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its record, and holds the answers in memory."

      - alert: SeqserveAnswersNotRecorded
        expr: sum by (instance) (increase(seqserve_record_dropped_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has dropped answers that it could not record."

  - name: seqserve-watch
    rules:
      # An event stays open for five steps after its last, so even one spike is seen here.
      - alert: SeqserveAnomaly
        expr: seqserve_anomaly_active == 1
        labels: { severity: critical }
        annotations:
          summary: "A watched series is unlike its past. This alert has its labels."

      - alert: SeqserveWatchBlind
        expr: |
          seqserve_watch_up == 0 or seqserve_watch_left_out > 0
            or (up == 0 and on (job, instance) last_over_time(seqserve_watch_up[1d]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not scoring all of its series. Its log says why."
