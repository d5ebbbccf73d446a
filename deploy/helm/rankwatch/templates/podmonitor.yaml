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
    {{- /* A job's own sidecar has the plain port, whatever the DaemonSet has. */}}
    {{- range list "rankwatch" (include "rankwatch.httpPort" .) | uniq }}
    - port: {{ . }}
      interval: {{ $.Values.podMonitor.interval }}
      {{- if eq . "rankwatch-tls" }}
      scheme: https
      tlsConfig:
        ca:
          secret: {name: {{ quote $.Values.tls.secret }}, key: ca.crt}
        {{- with $.Values.tls.name }}
        serverName: {{ quote . }}
        {{- end }}
      {{- end }}
      # `pod` in rankwatch_rank_info is the trainer's, and must not become the sidecar's.
      honorLabels: true
      {{- with $.Values.hostPort }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_controller_kind, __meta_kubernetes_pod_host_ip]
          regex: DaemonSet;(.+)
          targetLabel: instance
          replacement: "${1}:{{ . }}"
      {{- end }}
    {{- end }}
{{- end }}
