{{- $events := .Values.events | default (dict "enabled" true) }}
{{- $claim := (include "paceline.history" . | fromJson).claim }}
{{- if $events.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paceline-events
---
# An Event needs its workload's uid.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: paceline-events
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [list]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list]}
  - {apiGroups: [kubeflow.org], resources: [tfjobs, pytorchjobs, jaxjobs, mpijobs], verbs: [list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: paceline-events
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paceline-events}
subjects:
  - {kind: ServiceAccount, name: paceline-events, namespace: {{ .Release.Namespace }}}
{{- if $claim }}
---
# To take a lost volume out of the coordinator's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paceline-events
rules:
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [paceline-coordinator], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paceline-events
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-events}
subjects:
  - {kind: ServiceAccount, name: paceline-events, namespace: {{ .Release.Namespace }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-events
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: paceline-events}
  template:
    metadata:
      labels: {app.kubernetes.io/name: paceline-events}
      # It reads its keys only at the start.
      annotations: {paceline/master-keys: {{ include "paceline.masterKeys" . | quote }}}
    spec:
      {{- include "paceline.placement" . | nindent 6 }}
      serviceAccountName: paceline-events
      containers:
        - name: events
          image: {{ include "paceline.image" . }}
          command:
            - /bin/paceline
            - post-events
            - --coordinator=paceline-coordinator.{{ .Release.Namespace }}.svc
            - --token-file=/key/token
            {{- if $claim }}
            - --guard-volume
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: {{ include "paceline.securityContext" . }}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
      volumes:
        - {name: key, secret: {secretName: {{ include "paceline.keySecret" . }}}}
{{- end }}
