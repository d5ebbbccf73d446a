{{- if .Values.dashboards.enabled }}
{{- range $path, $content := .Files.Glob "files/grafana/*.json" }}
{{- $name := printf "%s-%s" (include "rankwatch.name" $) (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rankwatch.metadata" (list $ $name $.Values.dashboards.labels) | nindent 2 }}
data:
  rankwatch-{{ base $path }}: | {{- include "rankwatch.withLinks" (list $ (toString $content)) | nindent 4 }}
{{- end }}
{{- end }}
