# What `paceline up`, `reload` and `down` need for a Job. The agents themselves need nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paceline-launcher
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list, patch]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create, delete, get, list, patch]}
  - {apiGroups: [""], resources: [pods, pods/log, events], verbs: [get, list]}
  # `reload` tries a new image in a pod of its own.
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paceline-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-launcher}
subjects:
  - {kind: ServiceAccount, name: pipeline-runner}
