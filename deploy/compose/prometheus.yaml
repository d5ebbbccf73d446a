global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: rankwatch
    static_configs:
      - targets: ["sidecar:19400"]
        # Links in alerts and dashboards use `instance`, so it is the address that a browser reaches.
        labels: {instance: "localhost:19400"}
