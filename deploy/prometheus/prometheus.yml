global:
  scrape_interval: 5s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: seqserve
    static_configs:
      - targets: ["seqserve:8000"]

  # `seqserve watch`, if it runs. Its metrics keep the job and instance of the series that they score.
  - job_name: anomalies
    honor_labels: true
    static_configs:
      - targets: ["watch:9464"]
