{{- if and .Values.trainerRuntime.enabled (.Capabilities.APIVersions.Has "trainer.kubeflow.org/v1alpha1/ClusterTrainingRuntime") }}
{{ regexReplaceAllLiteral "registry.example/paceline:.*" (.Files.Get "files/trainer-runtime.yaml") (include "paceline.image" .) }}
{{- end }}
