{{- /* The same objects as without the chart, with the values put in. */}}
{{- $history := include "paceline.history" . | fromJson }}
{{- range .Files.Get "files/coordinator.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if eq $object.kind "Deployment" }}
{{- $pod := $object.spec.template.spec }}
{{- $_ := set (first $pod.containers) "image" (include "paceline.image" $) }}
{{- $_ := set (first $pod.containers) "resources" $.Values.coordinator.resources }}
{{- $_ := set (first $pod.volumes).secret "secretName" (include "paceline.keySecret" $) }}
{{- /* It reads its keys only at the start. */}}
{{- $_ := set $object.spec.template.metadata "annotations" (dict "paceline/master-keys" (include "paceline.masterKeys" $)) }}
{{- $container := first $pod.containers }}
{{- $settings := list (dict "name" "PACELINE_HISTORY_RETENTION" "value" $history.retention) (dict "name" "PACELINE_HISTORY_SIZE" "value" $history.size) }}
{{- if $history.claim }}
{{- $settings = append $settings (dict "name" "PACELINE_HISTORY" "value" "/history/history.db") }}
{{- $_ := set $container "volumeMounts" (append $container.volumeMounts (dict "name" "history" "mountPath" "/history")) }}
{{- /* OpenShift gives the pod a group itself, and refuses any other. */}}
{{- if not ($.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $_ := set $pod "securityContext" (dict "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
{{- end }}
{{- $_ := set $container "env" (concat $container.env $settings) }}
{{- $_ := mergeOverwrite $pod (deepCopy $.Values.coordinator.pod) }}
{{- if $history.claim }}
{{- $_ := set $pod "volumes" (append $pod.volumes (dict "name" "history" "persistentVolumeClaim" (dict "claimName" $history.claim))) }}
{{- end }}
{{- else if eq $object.kind "NetworkPolicy" }}
{{- $scrapers := (first (last $object.spec.ingress).from).namespaceSelector }}
{{- $_ := set (first $scrapers.matchExpressions) "values" $.Values.coordinator.monitoringNamespaces }}
{{- $readers := list (first (index $object.spec.ingress 1).from) }}
{{- range $history.apiServerCidrs }}
{{- $readers = append $readers (dict "ipBlock" (dict "cidr" .)) }}
{{- end }}
{{- $_ := set (index $object.spec.ingress 1) "from" $readers }}
{{- end }}
{{- if or $.Values.coordinator.networkPolicy (ne $object.kind "NetworkPolicy") }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
