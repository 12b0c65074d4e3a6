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
---
# RBAC limits only the names. Kubernetes fills a Secret of another type with any account's token, other controllers
# act on labels and annotations, and a Service with an address can draw other pods' traffic.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: paceline-webhook
spec:
  failurePolicy: Fail
  matchConstraints:
    # Argo CD would otherwise see these defaults as a difference.
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets, services], operations: [CREATE, UPDATE], scope: Namespaced}
  matchConditions:
    - name: is-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:paceline-webhook'
  variables:
    - {name: new, expression: dyn(object)}
  validations:
    - expression: request.kind.kind != 'Secret' || variables.new.type == 'Opaque'
      message: Paceline's webhook may write only an Opaque Secret
    - expression: >-
        request.kind.kind != 'Service' ||
        (variables.new.spec.?clusterIP.orValue('') == 'None' && !has(variables.new.spec.externalIPs))
      message: Paceline's webhook may write only a headless Service
    {{- range list "labels" "annotations" }}
    - expression: >-
        oldObject == null ? !has(object.metadata.{{ . }}) : object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
      message: Paceline's webhook may not set {{ . }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: paceline-webhook
spec:
  policyName: paceline-webhook
  validationActions: [Deny]
{{- end }}
