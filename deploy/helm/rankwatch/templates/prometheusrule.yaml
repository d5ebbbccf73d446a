{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rankwatch.metadata" (list . (include "rankwatch.name" .) .Values.prometheusRule.labels) | nindent 2 }}
{{- $rules := .Files.Get "files/rules.yaml" | required "files/rules.yaml is missing from the chart" }}
spec: {{- include "rankwatch.withLinks" (list . $rules) | nindent 2 }}
{{- end }}
