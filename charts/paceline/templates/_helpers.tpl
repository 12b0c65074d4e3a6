{{- define "paceline.image" -}}
{{ required "set image.repository to where Paceline's image is" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "paceline.keySecret" -}}
{{ .Values.existingSecret | default "paceline-coordinator" }}
{{- end }}
