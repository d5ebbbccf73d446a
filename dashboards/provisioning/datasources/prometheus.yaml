apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      # Must be the scrape interval: Grafana derives $__rate_interval from it.
      timeInterval: 15s
