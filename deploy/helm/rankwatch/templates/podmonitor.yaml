{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rankwatch.metadata" (list . (include "rankwatch.name" .) .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      rankwatch/sidecar: "true"
  namespaceSelector:
    any: {{ .Values.podMonitor.anyNamespace }}
  podMetricsEndpoints:
    - port: rankwatch
      interval: {{ .Values.podMonitor.interval }}
      # `pod` in rankwatch_rank_info is the trainer's, and must not become the sidecar's.
      honorLabels: true
      {{- with .Values.hostPort }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_controller_kind, __meta_kubernetes_pod_host_ip]
          regex: DaemonSet;(.+)
          targetLabel: instance
          replacement: "${1}:{{ . }}"
      {{- end }}
{{- end }}
