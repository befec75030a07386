global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: briskgate
    authorization:
      credentials_file: /prometheus/admin-key # the compose file writes it
    static_configs:
      - targets: [gateway:8000]
