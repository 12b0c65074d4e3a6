{{- define "paceline.image" -}}
{{ required "set image.repository to where Paceline's image is" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "paceline.keySecret" -}}
{{ .Values.existingSecret | default "paceline-master-key" }}
{{- end }}

{{- /* `helm upgrade --reuse-values` brings no defaults for values that are new. */}}
{{- define "paceline.masterKeys" -}}
{{ range $index, $number := .Values.masterKeys | default (list 1) }}{{ if $index }},{{ end }}{{ int64 $number }}{{ end }}
{{- end }}

{{- /* As JSON, and with no caBundle: the hook adds that. */}}
{{- define "paceline.webhookList" }}
{{- $client := dict "service" (dict "namespace" .Release.Namespace "name" "paceline-webhook" "path" "/inject") }}
{{- $webhooks := include "paceline.webhooks" (dict "clientConfig" $client) | fromYamlArray }}
{{- /* Chart 0.1.0 rendered a caBundle, so a sync would take it out of any webhook that kept its name. */}}
{{- range $webhooks }}
{{- $_ := set . "name" (print "v2." .name) }}
{{- end }}
{{- toJson $webhooks }}
{{- end }}

{{- define "paceline.securityContext" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, readOnlyRootFilesystem: true, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
{{- end }}
