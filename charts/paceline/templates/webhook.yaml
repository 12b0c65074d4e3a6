{{- if .Values.webhook.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: paceline-webhook
spec:
  selector: {app.kubernetes.io/name: paceline-webhook}
  ports: [{name: https, port: 443, targetPort: https}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-webhook
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: paceline-webhook}
  template:
    metadata:
      labels: {app.kubernetes.io/name: paceline-webhook}
      # It reads its keys only at the start.
      annotations: {paceline/master-keys: {{ include "paceline.masterKeys" . | quote }}}
    spec:
      {{- with .Values.webhook.pod }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      serviceAccountName: paceline-webhook
      enableServiceLinks: false
      containers:
        - name: webhook
          image: {{ include "paceline.image" . }}
          command: [/bin/paceline, webhook, --token-file=/key/token, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
          env:
            - {name: PACELINE_AGENT_IMAGE, value: {{ include "paceline.image" . | quote }}}
            {{- if .Values.webhook.useCoordinator }}
            - {name: PACELINE_COORDINATOR, value: paceline-coordinator.{{ .Release.Namespace }}.svc}
            {{- end }}
            {{- range $name, $value := .Values.webhook.options }}
            - {name: PACELINE_{{ $name | upper | replace "-" "_" }}, value: {{ quote $value }}}
            {{- end }}
          ports: [{name: https, containerPort: 8443}]
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          # It goes on answering until the Service has dropped it.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {{ toJson .Values.webhook.resources }}
          securityContext: {{ include "paceline.securityContext" . }}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: key, secret: {secretName: {{ include "paceline.keySecret" . }}}}
        - {name: tls, secret: {secretName: {{ .Values.webhook.existingSecret | default "paceline-webhook-certificate" }}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline-webhook
spec:
  # Unlike minAvailable, this lets a node be drained when there is one replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: paceline-webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: paceline
  {{- with .Values.webhook.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  {{- include "paceline.webhookList" . | fromJsonArray | toYaml | nindent 2 }}
{{- end }}
