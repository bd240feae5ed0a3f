# prometheus --config.file deploy/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: loraplex
    # With --api-key:
    # authorization:
    #   credentials_file: /etc/prometheus/loraplex-api-key
    static_configs:
      # Every replica by its own address, never through the balancer.
      - targets: ["127.0.0.1:8000"]
