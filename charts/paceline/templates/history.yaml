{{- $history := include "paceline.history" . | fromJson }}
{{- if and $history.claim (not $history.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $history.claim }}
  # The history outlives the installation.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ $history.volumeSize | quote }}}}
  {{- with $history.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if $history.readers }}
---
# It only reaches the port. What a reader sees there depends on its key.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paceline-reader
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["paceline-coordinator:metrics"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paceline-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-reader}
subjects:
  {{- range $history.readers }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
