image:
  # No image is published: build deploy/Dockerfile and push it to your registry.
  repository: rankwatch
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

daemonSet:
  # Off, the chart installs only the monitoring, for jobs that bring their own sidecar container.
  enabled: true

# Folders on the node. Trainers mount the first.
socketFolder: /run/rankwatch
stateFolder: /var/lib/rankwatch
# An init container gives those folders to group 19400. It is root, without capabilities.
# Turn it off if the nodes make the folders themselves.
prepareFolders: true
# Lets the sidecar see exit codes, and so tell which of its ranks ended a container.
hostPID: false

stallAfter: 10s
# Also serves the page on this port of each node, and points the links in alerts there. 0 is off.
hostPort: 0
# The port of each node on which sidecars report to the lead of a job that spans nodes. 0 is off.
peerPort: 19401
# HOST:PORT of a dedicated lead, in place of the sidecar on rank 0's node.
lead: ""
# A Secret of yours whose key `token` is the password of the page and the API. By default the chart makes one.
tokenSecret: ""
# A Secret of yours whose key `url` is a webhook, such as Slack's, that incidents are posted to.
webhookSecret: ""

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {cpu: "1", memory: 1Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector:
  kubernetes.io/os: linux
priorityClassName: ""

# These two need the Prometheus Operator. `labels` are for its selectors.
podMonitor:
  enabled: false
  interval: 15s
  # Also scrapes the sidecar containers of jobs in other namespaces.
  anyNamespace: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# ConfigMaps for the dashboard loader of Grafana's chart.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
