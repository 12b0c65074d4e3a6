# A standalone coordinator. Put your own image below, and make its key and Prometheus's token first:
#
#   kubectl create secret generic paceline-coordinator --from-literal token="$(openssl rand -hex 32)"
#   kubectl create secret generic paceline-metrics --from-literal token="$(openssl rand -hex 32)"
#
# Its history is in memory. To keep that, mount a volume and set PACELINE_HISTORY to a file on it, as the chart does.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-coordinator
  labels:
    app.kubernetes.io/name: paceline-coordinator
spec:
  # Two at once would each have part of a job. Running trainers do not notice the gap.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: paceline-coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: paceline-coordinator
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: coordinator
          image: registry.example/paceline:0.1.0
          command: [/coordinator]
          env:
            # As a variable, so that `kubectl exec ... -- /coordinator status` has it too.
            - {name: PACELINE_TOKEN_FILE, value: /etc/paceline/token}
            - name: PACELINE_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-metrics, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 29410}
            - {name: metrics, containerPort: 29411}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: key, mountPath: /etc/paceline, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: paceline-coordinator}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline-coordinator
  labels:
    app.kubernetes.io/name: paceline-coordinator
spec:
  selector:
    app.kubernetes.io/name: paceline-coordinator
  ports:
    - {name: grpc, port: 29410, appProtocol: grpc}
    - {name: metrics, port: 29411}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-coordinator
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: paceline-coordinator
  # With no egress rule it can dial nothing, and it never needs to.
  policyTypes: [Ingress, Egress]
  ingress:
    # The pods that `paceline inject` or `up` made, in any namespace.
    - ports: [{port: 29410}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: [{key: paceline/job, operator: Exists}]
        # The chart's pod that posts Events.
        - podSelector:
            matchLabels: {app.kubernetes.io/name: paceline-events}
    # The API server, for `paceline history`. Some reach pods through a tunnel in kube-system. Narrow the addresses to yours.
    - ports: [{port: 29411}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
        - ipBlock: {cidr: 0.0.0.0/0}
        - ipBlock: {cidr: "::/0"}
    # Prometheus.
    - ports: [{port: 29411}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [monitoring, gmp-system, gke-gmp-system]}
