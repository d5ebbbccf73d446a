{{- define "rankwatch.name" -}}
{{- ternary .Release.Name (printf "%s-rankwatch" .Release.Name) (contains "rankwatch" .Release.Name) -}}
{{- end }}

{{- define "rankwatch.selector" -}}
app.kubernetes.io/name: rankwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the chart's context, a name and further labels. */}}
{{- define "rankwatch.metadata" -}}
{{- $chart := index . 0 -}}
name: {{ index . 1 | quote }}
namespace: {{ $chart.Release.Namespace | quote }}
labels:
  {{- include "rankwatch.selector" $chart | nindent 2 }}
  app.kubernetes.io/version: {{ $chart.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $chart.Release.Service }}
  {{- with index . 2 }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Not empty if the sidecar needs its certificate. */}}
{{- define "rankwatch.usesTls" -}}
{{- if or .Values.tls.http (ne .Values.tls.peers "off") }}true{{ end -}}
{{- end }}

{{/* The name of the HTTP port, which tells the PodMonitor whether to speak TLS to it. */}}
{{- define "rankwatch.httpPort" -}}
{{- if .Values.tls.http }}rankwatch-tls{{ else }}rankwatch{{ end -}}
{{- end }}

{{- define "rankwatch.scheme" -}}
{{- if .Values.tls.http }}https{{ else }}http{{ end -}}
{{- end }}

{{/* Takes the chart's context and the rules or a dashboard. Gives their links to sidecars the right scheme. */}}
{{- define "rankwatch.withLinks" -}}
{{- index . 1 | replace "http://" (printf "%s://" (include "rankwatch.scheme" (index . 0))) -}}
{{- end }}

{{- define "rankwatch.probe" -}}
httpGet:
  path: /-/healthy
  port: {{ include "rankwatch.httpPort" . }}
  scheme: {{ include "rankwatch.scheme" . | upper }}
timeoutSeconds: 5
{{- end }}

{{/* What both containers have in common. It ends within securityContext. */}}
{{- define "rankwatch.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
