global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Workers report through the sidecars.
  - job_name: reach
    static_configs:
      - targets: ["gateway:9502", "statistician-sidecar:9502", "report-writer-sidecar:9502"]
