{{- if .Values.daemonSet.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "rankwatch.metadata" (list . (include "rankwatch.name" .) dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rankwatch.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: only one sidecar can hold a node's socket. Jobs run on, and their relays reconnect.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "rankwatch.selector" . | nindent 8 }}
        rankwatch/sidecar: "true"
    spec:
      automountServiceAccountToken: false
      # A Service called rankwatch would set variables that look like the sidecar's own.
      enableServiceLinks: false
      hostPID: {{ .Values.hostPID }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 19400
        runAsGroup: 19400
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.prepareFolders }}
      initContainers:
        # The kubelet makes host folders as root. Their owner can hand them to a group without any capability.
        - name: prepare
          command:
            - sh
            - -ec
            - chgrp 19400 /run/rankwatch /var/lib/rankwatch; chmod 0775 /run/rankwatch; chmod 0770 /var/lib/rankwatch
          {{- include "rankwatch.container" . | nindent 10 }}
            runAsNonRoot: false
            runAsUser: 0
      {{- end }}
      containers:
        - name: sidecar
          args: [daemon, "--stall-after={{ .Values.stallAfter }}", --http-token-file=/etc/rankwatch/token]
          env:
            - name: RANKWATCH_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.peerPort }}
            # The node's address, which a restarted pod still has.
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: RANKWATCH_PEER_LISTEN, value: "0.0.0.0:19401"}
            - {name: RANKWATCH_PEER_ADVERTISE, value: "$(NODE_IP):{{ . }}"}
            {{- end }}
            {{- with .Values.lead }}
            - {name: RANKWATCH_LEAD, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.webhookSecret }}
            - name: RANKWATCH_WEBHOOK
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            {{- end }}
          ports:
            - name: rankwatch
              containerPort: 19400
              {{- with .Values.hostPort }}
              hostPort: {{ . }}
              {{- end }}
            {{- with .Values.peerPort }}
            - {name: peers, containerPort: 19401, hostPort: {{ . }}}
            {{- end }}
          readinessProbe:
            httpGet: {path: /-/healthy, port: rankwatch}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /-/healthy, port: rankwatch}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- include "rankwatch.container" . | nindent 10 }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.stateFolder }}, type: DirectoryOrCreate}
        - name: token
          secret: {secretName: {{ .Values.tokenSecret | default (include "rankwatch.name" .) | quote }}}
{{- end }}
