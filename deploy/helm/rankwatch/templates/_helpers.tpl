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

{{/* What both containers have in common. It ends within securityContext. */}}
{{- define "rankwatch.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
volumeMounts:
  - {name: socket, mountPath: /run/rankwatch}
  - {name: state, mountPath: /var/lib/rankwatch}
  - {name: token, mountPath: /etc/rankwatch, readOnly: true}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
