{{- if .Values.webhook.enabled }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace "paceline-webhook").data }}
{{- if not $tls }}
{{- $authority := genCA "paceline-webhook" 36500 }}
{{- $host := printf "paceline-webhook.%s.svc" .Release.Namespace }}
{{- $pair := genSignedCert $host nil (list $host) 36500 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: paceline-webhook
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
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
      annotations: {paceline/certificate: {{ get $tls "tls.crt" | sha256sum | quote }}}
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
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: key, secret: {secretName: {{ include "paceline.keySecret" . }}}}
        - {name: tls, secret: {secretName: paceline-webhook}}
{{- $client := dict "service" (dict "namespace" .Release.Namespace "name" "paceline-webhook" "path" "/inject") "caBundle" (get $tls "ca.crt") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: paceline
webhooks:
  {{- include "paceline.webhooks" (dict "clientConfig" $client) }}
{{- end }}
