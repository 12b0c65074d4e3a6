{{- /* The same objects as without the chart, with the values put in. */}}
{{- range .Files.Get "files/coordinator.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if eq $object.kind "Deployment" }}
{{- $pod := $object.spec.template.spec }}
{{- $_ := set (first $pod.containers) "image" (include "paceline.image" $) }}
{{- $_ := set (first $pod.containers) "resources" $.Values.coordinator.resources }}
{{- $_ := set (first $pod.volumes).secret "secretName" (include "paceline.keySecret" $) }}
{{- /* It reads its keys only at the start. */}}
{{- $_ := set $object.spec.template.metadata "annotations" (dict "paceline/master-keys" (include "paceline.masterKeys" $)) }}
{{- $_ := mergeOverwrite $pod $.Values.coordinator.pod }}
{{- else if eq $object.kind "NetworkPolicy" }}
{{- $scrapers := (first (last $object.spec.ingress).from).namespaceSelector }}
{{- $_ := set (first $scrapers.matchExpressions) "values" $.Values.coordinator.monitoringNamespaces }}
{{- end }}
{{- if or $.Values.coordinator.networkPolicy (ne $object.kind "NetworkPolicy") }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
