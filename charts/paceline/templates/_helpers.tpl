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

{{- /*
The values as JSON, with `claim`, which is empty if there is to be no volume. Where Helm can see that the cluster has
no storage to give, there is none. Where it cannot, as under Argo CD, the hook stops the sync.
*/}}
{{- define "paceline.history" }}
{{- $defaults := dict "volume" true "volumeSize" "8Gi" "retention" "90d" "readers" (list "system:authenticated") "apiServerCidrs" (list "0.0.0.0/0" "::/0") }}
{{- $history := .Values.history | default dict | deepCopy }}
{{- range $name, $value := $defaults }}
{{- if not (hasKey $history $name) }}
{{- $_ := set $history $name $value }}
{{- end }}
{{- end }}
{{- /* Half of the volume, which leaves room for SQLite's log and for the file system. */}}
{{- $mebibytes := get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" $history.volumeSize) }}
{{- $_ := set $history "size" ($history.size | default (print (div (mul (regexFind "[0-9]+" $history.volumeSize | atoi) $mebibytes) 2) "Mi")) }}
{{- $claim := $history.existingClaim | default "paceline-history" }}
{{- $hasStorage := true }}
{{- if and $history.volume (not $history.existingClaim) (not $history.storageClass) (lookup "v1" "Namespace" "" "default") }}
{{- $hasStorage = not (empty (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim)) }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
{{- $hasStorage = or $hasStorage (eq "true" (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .)) }}
{{- end }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- $reserved := print (dig "spec" "claimRef" "namespace" "" .) "/" (dig "spec" "claimRef" "name" "" .) }}
{{- $isFree := and (eq $reserved "/") (not .spec.storageClassName) }}
{{- $hasStorage = or $hasStorage $isFree (eq $reserved (print $.Release.Namespace "/" $claim)) }}
{{- end }}
{{- end }}
{{- set $history "claim" (ternary $claim "" (and (not (empty $history.volume)) $hasStorage)) | toJson }}
{{- end }}

{{- /* What the chart's small pods take from the coordinator's. */}}
{{- define "paceline.placement" -}}
{{- with omit (.Values.coordinator.pod | default dict) "containers" "initContainers" "volumes" "restartPolicy" "serviceAccountName" "automountServiceAccountToken" }}
{{- toYaml . }}
{{- end }}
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
