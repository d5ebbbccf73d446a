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
# HOST:PORT of a dedicated lead, in place of the sidecar on rank 0's node. It needs tls.peers: mutual.
lead: ""
# A Secret of yours whose key `token` is the password of the page and the API. By default the chart makes one.
tokenSecret: ""
# A Secret of yours whose key `url` is a webhook, such as Slack's, that incidents are posted to.
webhookSecret: ""
# More variables for the sidecar, as in a container's `env`. Each option of `rankwatch daemon` has one.
extraEnv: []

tls:
  # A Secret of yours with tls.crt, tls.key and ca.crt, as cert-manager writes it. All nodes share it.
  secret: ""
  # The DNS name in that certificate. Empty, the certificate must hold every address that is dialled.
  name: rankwatch
  # Between sidecars: "off", "on" or "mutual". Keep the quotes, or YAML reads the first two as booleans.
  peers: "off"
  # Serves the page, the API and /metrics over HTTPS.
  http: false

# Off by default, since sidecars dial each other's nodes and the chart cannot know the nodes' addresses.
# Both lists are like `from` in a NetworkPolicy. A pod's own node always gets in, and so do its probes.
networkPolicy:
  enabled: false
  # Who may reach the peers' port besides the sidecars' pods: your nodes, as [{ipBlock: {cidr: 10.0.0.0/16}}].
  peersFrom: []
  # Who may reach the page, the API and /metrics: Prometheus, and with hostPort the browsers. Empty is nobody.
  httpFrom: []

resources:
  requests: {cpu: 100m, memory: 128Mi}
  # This leaves room for the lead of the largest job: see docs/performance.md.
  limits: {cpu: "1", memory: 3Gi}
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
