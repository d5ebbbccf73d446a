{{- if and .Values.daemonSet.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rankwatch.metadata" (list . (include "rankwatch.name" .) dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rankwatch.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # The ports are the container's, whatever the node's are. A rule without `from` would let everyone in.
  ingress:
    {{- if .Values.peerPort }}
    - ports: [{protocol: TCP, port: 19401}]
      from:
        - podSelector:
            matchLabels: {{- include "rankwatch.selector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.peersFrom | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.httpFrom }}
    - ports: [{protocol: TCP, port: 19400}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
