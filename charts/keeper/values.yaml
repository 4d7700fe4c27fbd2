# The namespaces whose runs it looks after, and in which it may end pods. Empty means all.
namespaces: []
# It quarantines no node while this many are quarantined. null is a tenth of the cluster's nodes, and at least 2.
maxQuarantined: null
# Only say, in Events and in its log, what it would do. It then has no right to change a node or a pod.
dryRun: false
# How long a node is NotReady before its pods are freed. Under 20 s, a pod that was only cut off could still be writing.
deadAfterSeconds: 20

notify:
  # A Secret in the keeper's namespace with a Slack or Google Chat webhook's URL, as NAME or NAME/KEY. The default key is "url".
  webhookSecret: null
  # How long a run's pods may take to start, or a run that lost its nodes may wait for others.
  stuckAfterSeconds: 1200
  # How long a run may print nothing.
  silentAfterSeconds: 3600
metrics:
  # Serve Prometheus metrics. podMonitoring does too, and adds a PodMonitoring and Rules for Google's managed Prometheus.
  enabled: false
  port: 8080
  podMonitoring: false

# Any image with Python 3.11 or newer. The program travels in the chart.
image: python:3.12-slim
imagePullSecrets: []
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 1Gi}
priorityClassName: ""
# With no tolerations it stays off the GPU nodes, whose faults it must outlive.
nodeSelector: {}
tolerations: []
