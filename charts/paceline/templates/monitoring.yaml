{{- if .Values.monitoring.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline-dashboard
  labels: {{ toJson .Values.monitoring.dashboardLabels }}
data:
  paceline.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: paceline
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{ .Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- range .Files.Get "files/pod-monitor.yaml" | splitList "\n---\n" }}
{{- $monitor := fromYaml . }}
{{- $_ := set $monitor.metadata "labels" $.Values.monitoring.labels }}
---
{{ toYaml $monitor }}
{{- end }}
{{- end }}
{{- end }}
