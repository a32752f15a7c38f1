global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: autotune-exporter
    static_configs:
      - targets: ["exporter:9470"]

  - job_name: autotune-workers
    http_sd_configs:
      - url: http://exporter:9470/discovery
        refresh_interval: 10s
