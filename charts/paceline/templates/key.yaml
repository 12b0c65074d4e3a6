{{- if not .Values.existingSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace "paceline-coordinator" }}
apiVersion: v1
kind: Secret
metadata:
  name: paceline-coordinator
  annotations:
    # Every token of a running job comes from it.
    helm.sh/resource-policy: keep
data:
  token: {{ dig "data" "token" (randAlphaNum 64 | b64enc) $old }}
{{- end }}
