{{- /*
The keys and the certificate are made in the cluster and belong to no release, so no sync changes or prunes them.
The account that makes them exists only while the hook runs.
*/}}
{{- $webhook := .Values.webhook }}
{{- $history := include "paceline.history" . | fromJson }}
{{- $events := dict "before" "pre-install,pre-upgrade,pre-rollback" }}
{{- /* The second run is for a MutatingWebhookConfiguration that was not there for the first. */}}
{{- if $webhook.enabled }}
{{- $_ := set $events "after" "post-install,post-upgrade,post-rollback" }}
{{- end }}
{{- $annotations := dict "helm.sh/hook" (values $events | sortAlpha | join ",") "helm.sh/hook-weight" "-1" }}
{{- $_ := set $annotations "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $metadata := dict "name" "paceline-prepare" "annotations" $annotations | toJson }}
{{- $subject := dict "kind" "ServiceAccount" "name" "paceline-prepare" "namespace" .Release.Namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: [paceline-master-key, paceline-metrics, paceline-webhook-certificate]}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ list "paceline-coordinator" "paceline-webhook" $webhook.existingSecret | compact | toJson }}}
  {{- with $history.claim }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get], resourceNames: [{{ quote . }}]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-prepare}
subjects: [{{ $subject }}]
{{- if or $webhook.enabled $history.claim }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ $metadata }}
rules:
  {{- if $webhook.enabled }}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [paceline], verbs: [get, patch]}
  {{- end }}
  {{- if $history.claim }}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paceline-prepare}
subjects: [{{ $subject }}]
{{- end }}
{{- range $when, $event := $events }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paceline-prepare-{{ $when }}
  # An upgrade must be able to mend a webhook that is down.
  labels: {paceline/inject: disabled}
  annotations:
    helm.sh/hook: {{ $event }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]
  template:
    metadata:
      # A sidecar would keep the Job from ending.
      labels: {sidecar.istio.io/inject: "false"}
    spec:
      {{- include "paceline.placement" $ | nindent 6 }}
      serviceAccountName: paceline-prepare
      restartPolicy: Never
      containers:
        - name: prepare
          image: {{ include "paceline.image" $ }}
          command:
            - /bin/paceline
            - prepare-chart
            {{- if not $.Values.existingSecret }}
            - --master-keys={{ include "paceline.masterKeys" $ }}
            {{- end }}
            {{- if $history.claim }}
            - --history-claim={{ $history.claim }}
            - --existing-claim={{ not (empty $history.existingClaim) }}
            {{- with $history.storageClass }}
            - --history-class={{ . }}
            {{- end }}
            {{- end }}
            {{- if $webhook.enabled }}
            - {{ print "--webhooks=" (include "paceline.webhookList" $) | toJson }}
            {{- with $webhook.existingSecret }}
            - --certificate-secret={{ . }}
            {{- end }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: {{ include "paceline.securityContext" $ }}
{{- end }}
