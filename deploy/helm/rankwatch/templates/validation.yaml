{{- /* Renders nothing. It refuses values that are each valid but do not work together. */ -}}
{{- $values := .Values }}
{{- if and $values.lead (ne $values.tls.peers "mutual") }}
{{- fail "a dedicated lead takes only peers with a certificate: with lead, set tls.peers=mutual and tls.secret" }}
{{- end }}
{{- if and (include "rankwatch.usesTls" .) (not $values.tls.secret) }}
{{- fail "TLS needs a certificate: set tls.secret to a Secret with tls.crt, tls.key and ca.crt" }}
{{- end }}
{{- if and $values.tls.secret (not (include "rankwatch.usesTls" .)) }}
{{- fail "tls.secret alone turns nothing on: set tls.peers=mutual, tls.http=true or both" }}
{{- end }}

{{- /* Probes, ports and the checks above follow these values, and would not follow their variables. */ -}}
{{- $valueOf := dict
  "RANKWATCH_LEAD" "lead"
  "RANKWATCH_PEER_LISTEN" "peerPort"
  "RANKWATCH_PEER_ADVERTISE" "peerPort"
  "RANKWATCH_PEER_TLS" "tls.peers"
  "RANKWATCH_PEER_TLS_NAME" "tls.name"
  "RANKWATCH_HTTP_TLS" "tls.http"
  "RANKWATCH_HTTP_TOKEN_FILE" "tokenSecret"
  "RANKWATCH_STALL_AFTER" "stallAfter"
  "RANKWATCH_TLS_CERT" "tls.secret"
  "RANKWATCH_TLS_KEY" "tls.secret"
  "RANKWATCH_TLS_CA" "tls.secret"
}}
{{- range $values.extraEnv }}
{{- if hasKey $valueOf .name }}
{{- fail (printf "extraEnv cannot hold %s: set %s" .name (get $valueOf .name)) }}
{{- end }}
{{- end }}

{{- if and $values.daemonSet.enabled $values.networkPolicy.enabled }}
{{- if and $values.peerPort (not $values.networkPolicy.peersFrom) }}
{{- fail "the policy would shut out peers, which may arrive from their node's address: set networkPolicy.peersFrom to your nodes, as [{ipBlock: {cidr: 10.0.0.0/16}}]" }}
{{- end }}
{{- if and (or $values.podMonitor.enabled $values.hostPort) (not $values.networkPolicy.httpFrom) }}
{{- fail "the policy would shut out Prometheus and browsers: with podMonitor or hostPort, set networkPolicy.httpFrom" }}
{{- end }}
{{- end }}
