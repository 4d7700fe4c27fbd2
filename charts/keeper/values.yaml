# The namespaces whose runs it looks after, and in which it may end pods. Empty means all.
namespaces: []
# The most faulty nodes that may be in quarantine at once. null means a tenth of the cluster's nodes, and at least 2.
maxQuarantined: null
# Only report what it would do, in Events and in its log. It then has no right to change a node or a pod.
dryRun: false
# How long a node is NotReady before its pods are deleted. Under 20 s, a pod that was only cut off could still be writing.
deadAfterSeconds: 20

probe:
  # Test a faulty node once it has been rebooted or repaired, and release it if it passes.
  enabled: true
  # Any image with Python and a PyTorch that can use the nodes' GPUs. The runs' own is on the nodes already.
  image: nvcr.io/nvidia/nemo:26.06.01
  # How many GPUs the cluster's nodes have. There is a DaemonSet for each number.
  gpusPerNode: [4, 8]

notify:
  # A Secret in the keeper's namespace with a Slack or Google Chat webhook's URL, as NAME or NAME/KEY. The default key is "url".
  webhookSecret: null
  # Send an alert when a run's pods have not started, or a run that lost its nodes has waited, for this long.
  stuckAfterSeconds: 1200
  # Send an alert when a run has printed nothing for this long.
  silentAfterSeconds: 3600
metrics:
  # Serve Prometheus metrics. podMonitoring does too, and adds a PodMonitoring and Rules for Google's managed Prometheus.
  enabled: false
  port: 8080
  podMonitoring: false

# Any image with Python 3.11 or newer, by tag or as NAME@sha256:DIGEST. The chart brings the program, in a ConfigMap.
image: python:3.12-slim
imagePullSecrets: []
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 1Gi}
priorityClassName: ""
# With no tolerations it stays off the GPU nodes, so that their faults cannot stop it.
nodeSelector: {}
tolerations: []
