# A job that brings its own sidecar, for clusters that forbid hostPath. It meets the `restricted` Pod Security
# Standard, and needs Kubernetes 1.29. The trainer's image holds torch, rankwatch and train.py.
# A pod's own /sys has the RDMA ports without their counters, so no link fault can accuse a host. Where a
# read-only hostPath is allowed after all, uncomment the three lines that mount the host's.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-with-sidecar
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        rankwatch/sidecar: "true" # for the chart's PodMonitor
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: rankwatch
          image: registry.example.com/rankwatch:0.4.0
          restartPolicy: Always
          env:
            - name: RANKWATCH_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: rankwatch, containerPort: 19400}
          startupProbe:
            httpGet: {path: /-/healthy, port: rankwatch}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /-/healthy, port: rankwatch}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch}
            - {name: incidents, mountPath: /var/lib/rankwatch}
      containers:
        - name: trainer
          image: registry.example.com/trainer:1
          # `rankwatch run` prints the verdict in the job's log, which outlives the pod's sidecar.
          command: [rankwatch, run, --, torchrun, --standalone, --nproc-per-node=8, train.py]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: RANKWATCH_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            # - {name: RANKWATCH_SYSFS, value: /host/sys}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch, readOnly: true}
            # - {name: host-sys, mountPath: /host/sys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: incidents, emptyDir: {sizeLimit: 256Mi}}
        # - {name: host-sys, hostPath: {path: /sys, type: Directory}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
