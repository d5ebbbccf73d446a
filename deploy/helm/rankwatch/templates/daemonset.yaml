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
        # Gives the Secrets' files to that group. It leaves host folders alone.
        fsGroup: 19400
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.prepareFolders }}
      initContainers:
        # The kubelet makes host folders as root. Their owner can hand them to a group without any capability.
        - name: prepare
          command:
            - sh
            - -ec
            - chgrp 19400 /run/rankwatch /var/lib/rankwatch; chmod 0775 /run/rankwatch; chmod 0770 /var/lib/rankwatch
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch}
            - {name: state, mountPath: /var/lib/rankwatch}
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
            {{- if ne .Values.tls.peers "off" }}
            - {name: RANKWATCH_PEER_TLS, value: {{ quote .Values.tls.peers }}}
            {{- with .Values.tls.name }}
            - {name: RANKWATCH_PEER_TLS_NAME, value: {{ quote . }}}
            {{- end }}
            {{- end }}
            {{- if .Values.tls.http }}
            - {name: RANKWATCH_HTTP_TLS, value: "on"}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: RANKWATCH_TLS_CERT, value: /etc/rankwatch-tls/tls.crt}
            - {name: RANKWATCH_TLS_KEY, value: /etc/rankwatch-tls/tls.key}
            - {name: RANKWATCH_TLS_CA, value: /etc/rankwatch-tls/ca.crt}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: {{ include "rankwatch.httpPort" . }}
              containerPort: 19400
              {{- with .Values.hostPort }}
              hostPort: {{ . }}
              {{- end }}
            {{- with .Values.peerPort }}
            - {name: peers, containerPort: 19401, hostPort: {{ . }}}
            {{- end }}
          readinessProbe:
            {{- include "rankwatch.probe" . | nindent 12 }}
          livenessProbe:
            {{- include "rankwatch.probe" . | nindent 12 }}
            failureThreshold: 6
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch}
            - {name: state, mountPath: /var/lib/rankwatch}
            - {name: token, mountPath: /etc/rankwatch, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/rankwatch-tls, readOnly: true}
            {{- end }}
          {{- include "rankwatch.container" . | nindent 10 }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketFolder }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.stateFolder }}, type: DirectoryOrCreate}
        - name: token
          secret: {secretName: {{ .Values.tokenSecret | default (include "rankwatch.name" .) | quote }}}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 288 # 0440
            # Named, so that the pod's events say which key is missing.
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              - {key: ca.crt, path: ca.crt}
        {{- end }}
{{- end }}
