apiVersion: 1
providers:
  - name: briskgate
    type: file
    options:
      path: /etc/grafana/dashboards
