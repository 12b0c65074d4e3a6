image:
  # Required, as in registry.example/team/paceline. Every namespace's pods pull it too.
  repository: ""
  # By default the chart's own version.
  tag: ""

# A Secret of yours whose key `token` has the master key. By default the chart makes one, and keeps it.
existingSecret: ""
# The master keys that the chart makes, by number, with the current one first. To change the key, go to [2, 1], and later to [2].
masterKeys: [1]

# Each `pod` is merged into that pod's spec, as for a nodeSelector, tolerations or imagePullSecrets.
# The chart's hook and the pod that posts Events take the coordinator's.
coordinator:
  pod: {}
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 1Gi}
  # The namespaces that may scrape it, besides `history.apiServerCidrs`. Set `networkPolicy` to false to let anything reach it.
  networkPolicy: true
  monitoringNamespaces: [monitoring, gmp-system, gke-gmp-system]

# The finished jobs, for `paceline history` and `paceline nodes`.
history:
  # Without a volume, the coordinator keeps only the latest, in memory.
  volume: true
  volumeSize: 8Gi
  # By default the cluster's. If it has none, Helm installs no volume.
  storageClass: ""
  # A claim of yours, in place of the chart's. Set `volumeSize` to its size.
  existingClaim: ""
  # A job is removed at this age, or sooner if the history is larger than `size`, by default half of `volumeSize`.
  retention: 90d
  size: ""
  # The groups that may reach the coordinator through the API server. Each reader also needs a key.
  readers: [system:authenticated]
  # Where the API server connects from, for the NetworkPolicy.
  apiServerCidrs: [0.0.0.0/0, "::/0"]

# A pod that posts each restart, stall and verdict as an Event on its workload.
# It also has the coordinator start without its volume, if that is lost.
events:
  enabled: true

webhook:
  enabled: false
  replicas: 2
  pod: {}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}
  # Whether the jobs meet at the chart's coordinator, and not at their own pod 0.
  useCoordinator: true
  # Options of `paceline inject` for every workload, as in {hang-timeout: auto}. Annotations override them.
  options: {}
  # A Secret of yours with tls.crt, tls.key and ca.crt, for paceline-webhook.NAMESPACE.svc. By default the chart makes one.
  existingSecret: ""
  # For the MutatingWebhookConfiguration, as in {cert-manager.io/inject-ca-from: paceline-system/NAME}.
  annotations: {}

# The PodMonitors and the alert rules are installed if the cluster has the Prometheus operator.
monitoring:
  enabled: true
  # What your Prometheus selects them by, as in {release: kube-prometheus-stack}.
  labels: {}
  # What your Grafana's sidecar selects a dashboard's ConfigMap by.
  dashboardLabels: {grafana_dashboard: "1"}

# The runtime paceline-torch is installed if the cluster has Kubeflow Trainer.
trainerRuntime:
  enabled: true
