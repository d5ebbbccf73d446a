apiVersion: 1
providers:
  - name: rankwatch
    folder: rankwatch
    type: file
    options:
      path: /etc/grafana/dashboards/rankwatch
