{{- if .Values.webhook.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paceline-webhook
---
# It can write two objects in each namespace, and no others.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: paceline-webhook
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [paceline-key], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services], resourceNames: [paceline-peers], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: paceline-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paceline-webhook}
subjects:
  - {kind: ServiceAccount, name: paceline-webhook, namespace: {{ .Release.Namespace }}}
{{- end }}
