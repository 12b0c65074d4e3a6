# For the Prometheus operator: the pods that `paceline inject` or `up` made, and a standalone coordinator.
# Apply it in the coordinator's namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: paceline-agents
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions: [{key: paceline/job, operator: Exists}]
  podMetricsEndpoints: [{port: agent-metrics, interval: 15s}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: paceline-coordinator
spec:
  # Only in its own namespace: a pod with this label is sent the token.
  selector:
    matchLabels: {app.kubernetes.io/name: paceline-coordinator}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        credentials: {name: paceline-metrics, key: token}
