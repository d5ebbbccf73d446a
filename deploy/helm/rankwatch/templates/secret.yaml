{{- if and .Values.daemonSet.enabled (not .Values.tokenSecret) }}
{{- $name := include "rankwatch.name" . }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace $name }}
# One token for all nodes, so that a link in any alert opens with the same password. Upgrades keep it.
apiVersion: v1
kind: Secret
metadata: {{- include "rankwatch.metadata" (list . $name dict) | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
