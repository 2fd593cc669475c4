# For `promtool test rules`. Each case has a series that fires and a neighbour that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: availability
    interval: 1m
    input_series:
      - { series: 'up{job="pods", instance="well"}', values: 1x20 }
      - { series: 'up{job="pods", instance="empty"}', values: 1x20 }
      - { series: 'up{job="pods", instance="gone"}', values: 1x4 0x15 }
      - { series: 'up{job="pods", instance="another-program"}', values: 1x40 }
      - { series: 'up{job="pods", instance="another-that-is-down"}', values: 0x40 }
      - { series: 'seqserve_workers{job="pods", instance="well"}', values: 2x20 }
      - { series: 'seqserve_workers{job="pods", instance="empty"}', values: 2x20 }
      - { series: 'seqserve_workers{job="pods", instance="gone"}', values: 2x4 stale }
      - { series: 'seqserve_model_info{job="pods", instance="well", model="ecg"}', values: 2x20 }
      - { series: 'seqserve_worker_restarts_total{instance="well"}', values: 3x20 }
      - { series: 'seqserve_worker_restarts_total{instance="empty"}', values: 0x4 1x15 }
    alert_rule_test:
      - { alertname: SeqserveDown, eval_time: 5m, exp_alerts: [] }
      - alertname: SeqserveDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, job: pods, instance: gone }
            exp_annotations: { summary: gone cannot be scraped. }
      - alertname: SeqserveDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: The service cannot be scraped. }
      - alertname: SeqserveNoModel
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: pods, instance: empty }
            exp_annotations: { summary: empty has no model loaded. }
      - alertname: SeqserveWorkerCrashed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: empty }
            exp_annotations:
              summary: A worker of empty was replaced. Check the log and the memory limit.

  - name: statuses
    interval: 1m
    input_series:
      - { series: 'seqserve_requests_total{model="failing", status="200"}', values: 0+90x20 }
      - { series: 'seqserve_requests_total{model="failing", status="504"}', values: 0+10x20 }
      - { series: 'seqserve_requests_total{model="busy", status="200"}', values: 0+80x20 }
      - { series: 'seqserve_requests_total{model="busy", status="429"}', values: 0+20x20 }
      - { series: 'seqserve_requests_total{model="misused", status="422"}', values: 0+999x20 }
      - { series: 'seqserve_requests_total{model="misused", status="500"}', values: 0+1x20 }
    alert_rule_test:
      - alertname: SeqserveErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, model: failing }
            exp_annotations: { summary: 10% of the requests to failing fail or time out. }
      - alertname: SeqserveOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: busy }
            exp_annotations: { summary: 20% of the requests to busy are refused. Add replicas. }

  - name: time
    interval: 1m
    input_series:
      - { series: 'seqserve_request_seconds_bucket{model="slow", le="1.0"}', values: 0+95x30 }
      - { series: 'seqserve_request_seconds_bucket{model="slow", le="2.5"}', values: 0+100x30 }
      - { series: 'seqserve_request_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x30 }
      - { series: 'seqserve_request_seconds_bucket{model="fast", le="1.0"}', values: 0+999x30 }
      - { series: 'seqserve_request_seconds_bucket{model="fast", le="2.5"}', values: 0+1000x30 }
      - { series: 'seqserve_request_seconds_bucket{model="fast", le="+Inf"}', values: 0+1000x30 }
      - { series: 'seqserve_compute_seconds_sum{instance="small", model="slow"}', values: 0+108x30 }
      - { series: 'seqserve_compute_seconds_sum{instance="large", model="slow"}', values: 0+108x30 }
      - { series: 'seqserve_workers{instance="small"}', values: 2x30 }
      - { series: 'seqserve_workers{instance="large"}', values: 4x30 }
    alert_rule_test:
      - alertname: SeqserveSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: slow }
            exp_annotations: { summary: The p99 of slow is over 1 s. }
      - alertname: SeqserveSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: small }
            exp_annotations: { summary: The workers of small compute 90% of the time. }

  - name: loading
    interval: 1m
    input_series:
      - { series: 'seqserve_model_loads_total{model="early", result="failed"}', values: 1x40 }
      - { series: 'seqserve_model_loads_total{model="late", result="failed"}', values: 0x19 1x20 }
      - { series: 'seqserve_model_loads_total{model="late", result="ok"}', values: 1+1x40 }
      - series: 'seqserve_model_info{instance="a", model="late", version="1", device="cpu", kernels="stock"}'
        values: 1x40
      - series: 'seqserve_model_info{instance="b", model="late", version="2", device="cuda", kernels="stock"}'
        values: 1x40
      - series: 'seqserve_model_info{instance="c", model="early", version="1", device="cpu", kernels="native"}'
        values: 1x40
      - series: 'seqserve_model_info{instance="d", model="early", version="1", device="cpu", kernels="native"}'
        values: 1x40
    alert_rule_test:
      - alertname: SeqserveLoadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, model: early }
            exp_annotations: { summary: A version of early did not load. The log says why. }
      - alertname: SeqserveLoadFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: late }
            exp_annotations: { summary: A version of late did not load. The log says why. }
      - { alertname: SeqserveMixedVersions, eval_time: 10m, exp_alerts: [] }
      - alertname: SeqserveMixedVersions
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, model: late }
            exp_annotations: { summary: Requests are answered by 2 versions of late. }
      - alertname: SeqservePortableGraph
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The native kernels did not load on a, so models run slower." }

  - name: drift
    interval: 1m
    input_series:
      - { series: 'seqserve_input_drift_bucket{model="ecg", le="3.0"}', values: 0+2x60 }
      - { series: 'seqserve_input_drift_bucket{model="ecg", le="5.0"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_bucket{model="ecg", le="+Inf"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_count{model="ecg"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_bucket{model="steady", le="3.0"}', values: 0+8x60 }
      - { series: 'seqserve_input_drift_bucket{model="steady", le="5.0"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_bucket{model="steady", le="+Inf"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_count{model="steady"}', values: 0+10x60 }
      - { series: 'seqserve_input_drift_bucket{model="rare", le="3.0"}', values: 0x60 }
      - { series: 'seqserve_input_drift_bucket{model="rare", le="5.0"}', values: 0+1x60 }
      - { series: 'seqserve_input_drift_bucket{model="rare", le="+Inf"}', values: 0+1x60 }
      - { series: 'seqserve_input_drift_count{model="rare"}', values: 0+1x60 }
    alert_rule_test:
      - alertname: SeqserveInputDrift
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg }
            exp_annotations:
              summary: Most inputs of ecg lie over 3 standard deviations from its training data.

  - name: novelty
    interval: 1m
    input_series:
      - { series: 'seqserve_novel_items_total{model="ecg"}', values: 0+2x60 }
      - { series: 'seqserve_novelty_checks_total{model="ecg"}', values: 0+10x60 }
      - { series: 'seqserve_novel_items_total{model="steady"}', values: 0+1x60 }
      - { series: 'seqserve_novelty_checks_total{model="steady"}', values: 0+50x60 }
      - { series: 'seqserve_novel_items_total{model="rare"}', values: 0+1x60 }
      - { series: 'seqserve_novelty_checks_total{model="rare"}', values: 0+1x60 }
    alert_rule_test:
      - alertname: SeqserveNovelInputs
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg }
            exp_annotations:
              summary: Over a tenth of the inputs of ecg are unlike its training data.

  - name: held versions
    interval: 1m
    input_series:
      - { series: 'seqserve_held_versions{instance="a", model="sales"}', values: 0x4 2x30 }
      - { series: 'seqserve_held_versions{instance="b", model="sales"}', values: 0x4 2x30 }
      - { series: 'seqserve_held_versions{instance="a", model="promoted"}', values: 0x4 1x9 0x20 }
      - { series: 'seqserve_held_versions{instance="a", model="steady"}', values: 0x35 }
    alert_rule_test:
      - { alertname: SeqserveVersionHeld, eval_time: 14m, exp_alerts: [] }
      - alertname: SeqserveVersionHeld
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: sales }
            exp_annotations:
              summary: 2 new version(s) of sales are held back. `seqserve info` says why.

  - name: class mix
    interval: 10m
    input_series:
      - { series: 'seqserve_predictions_total{model="ecg", label="normal"}', values: 0+100x170 }
      - { series: 'seqserve_predictions_total{model="ecg", label="new"}', values: _x144 0+100x26 }
      - { series: 'seqserve_predictions_total{model="steady", label="a"}', values: 0+100x170 }
      - { series: 'seqserve_predictions_total{model="steady", label="b"}', values: 0+100x144 14550+150x25 }
      - { series: 'seqserve_predictions_total{model="young", label="a"}', values: _x144 0+100x26 }
    alert_rule_test:
      - alertname: SeqserveClassMixShifted
        eval_time: 27h
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg }
            exp_annotations:
              summary: 50% of the answers of ecg moved to other classes since yesterday.

  - name: live accuracy
    interval: 1m
    input_series:
      - { series: 'seqserve_live_pairs{model="ecg", version="1"}', values: 500x20 }
      - { series: 'seqserve_live_score{model="ecg", version="1", score="accuracy"}', values: 0.1x20 }
      - { series: 'seqserve_validation_score{model="ecg", version="1", score="accuracy"}', values: 0.9x20 }
      - { series: 'seqserve_live_pairs{model="ecg", version="2"}', values: 500x20 }
      - { series: 'seqserve_model_info{model="ecg", version="2"}', values: 1x20 }
      - { series: 'seqserve_live_score{model="ecg", version="2", score="accuracy"}', values: 0.85x20 }
      - { series: 'seqserve_validation_score{model="ecg", version="2", score="accuracy"}', values: 0.9x20 }
      - { series: 'seqserve_baseline_score{model="ecg", version="2", score="accuracy"}', values: 0.5x20 }
      - { series: 'seqserve_live_pairs{model="ecg", version="3"}', values: 500x20 }
      - { series: 'seqserve_canary_info{model="ecg", version="3"}', values: 1x20 }
      - { series: 'seqserve_live_score{model="ecg", version="3", score="accuracy"}', values: 0.3x20 }
      - { series: 'seqserve_validation_score{model="ecg", version="3", score="accuracy"}', values: 0.9x20 }
      - { series: 'seqserve_baseline_score{model="ecg", version="3", score="accuracy"}', values: 0.5x20 }
      - { series: 'seqserve_live_pairs{model="few", version="1"}', values: 9x20 }
      - { series: 'seqserve_model_info{model="few", version="1"}', values: 1x20 }
      - { series: 'seqserve_live_score{model="few", version="1", score="accuracy"}', values: 0.1x20 }
      - { series: 'seqserve_validation_score{model="few", version="1", score="accuracy"}', values: 0.9x20 }
      - { series: 'seqserve_live_pairs{model="sales", version="1"}', values: 500x20 }
      - { series: 'seqserve_model_info{model="sales", version="1"}', values: 1x20 }
      - { series: 'seqserve_live_score{model="sales", version="1", score="wape"}', values: 0.12x20 }
      - { series: 'seqserve_validation_score{model="sales", version="1", score="wape"}', values: 0.1x20 }
      - { series: 'seqserve_live_score{model="sales", version="1", score="mae"}', values: 10x20 }
      - { series: 'seqserve_baseline_score{model="sales", version="1", score="mae"}', values: 11x20 }
      - { series: 'seqserve_live_score{model="sales", version="1", score="mase"}', values: 0.8x20 }
      - { series: 'seqserve_live_pairs{model="sales", version="2"}', values: 500x20 }
      - { series: 'seqserve_canary_info{model="sales", version="2"}', values: 1x20 }
      - { series: 'seqserve_live_score{model="sales", version="2", score="wape"}', values: 0.2x20 }
      - { series: 'seqserve_validation_score{model="sales", version="2", score="wape"}', values: 0.1x20 }
      - { series: 'seqserve_live_score{model="sales", version="2", score="mae"}', values: 20x20 }
      - { series: 'seqserve_baseline_score{model="sales", version="2", score="mae"}', values: 11x20 }
      - { series: 'seqserve_live_score{model="sales", version="2", score="mase"}', values: 1.5x20 }
      - { series: 'seqserve_record_failures_total{instance="well"}', values: 0 3x20 }
      - { series: 'seqserve_record_failures_total{instance="full"}', values: 0+120x20 }
      - { series: 'seqserve_record_dropped_total{instance="well"}', values: 0x20 }
      - { series: 'seqserve_record_dropped_total{instance="full"}', values: 0x9 70x10 }
    alert_rule_test:
      - alertname: SeqserveAccuracyDecayed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg, version: "3", score: accuracy }
            exp_annotations: { summary: The live accuracy of ecg version 3 is much worse than in validation. }
          - exp_labels: { severity: warning, model: sales, version: "2", score: wape }
            exp_annotations: { summary: The live wape of sales version 2 is much worse than in validation. }
      - alertname: SeqserveWorseThanBaseline
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg, version: "3", score: accuracy }
            exp_annotations: { summary: ecg version 3 loses to a simple baseline in live accuracy. }
          - exp_labels: { severity: warning, model: sales, version: "2", score: mae }
            exp_annotations: { summary: sales version 2 loses to a simple baseline in live mae. }
      - alertname: SeqserveWorseThanOtherVersion
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: ecg, version: "3", score: accuracy }
            exp_annotations: { summary: ecg version 3 loses to another version in live accuracy. }
          - exp_labels: { severity: warning, model: sales, version: "2", score: mase }
            exp_annotations: { summary: sales version 2 loses to another version in live mase. }
      - alertname: SeqserveRecordFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: full }
            exp_annotations: { summary: "full cannot use its record, and holds the answers in memory." }
      - alertname: SeqserveAnswersNotRecorded
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, instance: full }
            exp_annotations: { summary: full has dropped answers that it could not record. }

  - name: watching
    interval: 1m
    input_series:
      - { series: 'seqserve_anomaly_active{job="shop"}', values: 0x4 1x5 0x10 }
      - { series: 'seqserve_anomaly_active{job="blog"}', values: 0x20 }
      - { series: 'seqserve_watch_up{instance="well"}', values: 1x20 }
      - { series: 'seqserve_watch_up{instance="cut-off"}', values: 1x4 0x15 }
      - { series: 'seqserve_watch_up{instance="gone"}', values: 1x4 stale }
      - { series: 'up{instance="gone"}', values: 1x4 0x15 }
      - { series: 'up{instance="never-started"}', values: 0x20 }
    alert_rule_test:
      - alertname: SeqserveAnomaly
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations: { summary: A watched series is unlike its past. This alert has its labels. }
      - { alertname: SeqserveAnomaly, eval_time: 12m, exp_alerts: [] }
      - alertname: SeqserveWatchBlind
        eval_time: 17m
        exp_alerts:
          - exp_labels: { instance: cut-off, severity: warning }
            exp_annotations: { summary: cut-off is not scoring all of its series. Its log says why. }
          - exp_labels: { instance: gone, severity: warning }
            exp_annotations: { summary: gone is not scoring all of its series. Its log says why. }
