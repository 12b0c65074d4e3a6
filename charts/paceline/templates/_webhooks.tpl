{{- define "paceline.webhooks" }}
  {{- /* A mistyped value reaches the webhook too, which says so. */}}
  {{- $labelled := "{matchExpressions: [{key: paceline/inject, operator: Exists}, {key: paceline/inject, operator: NotIn, values: [disabled]}]}" }}
  {{- range $chooser := list "workload" "namespace" }}
  {{- range $event := list "inject" "suspend" }}
  - name: {{ $chooser }}.{{ $event }}.paceline.internal
    {{- /* The selectors keep every other object away from it, also while it is down. */}}
    {{- if eq $chooser "workload" }}
    objectSelector: {{ $labelled }}
    {{- else }}
    namespaceSelector: {{ $labelled }}
    objectSelector: {matchExpressions: [{key: paceline/inject, operator: DoesNotExist}]}
    {{- end }}
    {{- /* A job that asked for the agent must not silently run without it, but a queue must be able to suspend it. */}}
    failurePolicy: {{ eq $event "inject" | ternary "Fail" "Ignore" }}
    sideEffects: NoneOnDryRun
    admissionReviewVersions: [v1]
    clientConfig: {{ toJson $.clientConfig }}
    matchConditions:
      - name: has-a-new-spec
        expression: oldObject == null || object.spec != oldObject.spec
      - name: is-this-event
        expression: >-
          {{ eq $event "suspend" }} == (oldObject != null &&
          (object.spec.?suspend.orValue(false) || object.spec.?runPolicy.?suspend.orValue(false)) !=
          (oldObject.spec.?suspend.orValue(false) || oldObject.spec.?runPolicy.?suspend.orValue(false)))
      - name: is-not-made-by-another-workload
        expression: >-
          !has(object.metadata.ownerReferences) || !object.metadata.ownerReferences.exists(owner,
          owner.kind in ['CronJob', 'JobSet', 'TrainJob', 'MPIJob', 'LeaderWorkerSet', 'Pod'])
    rules:
      {{- $resources := dict "batch" (list "jobs" "cronjobs") "kubeflow.org" (list "tfjobs" "pytorchjobs" "jaxjobs" "mpijobs") }}
      {{- $_ := merge $resources (dict "jobset.x-k8s.io" (list "jobsets") "trainer.kubeflow.org" (list "trainjobs") "batch.volcano.sh" (list "jobs")) }}
      {{- if eq $chooser "workload" }}
      {{- $_ := merge $resources (dict "apps" (list "statefulsets") "leaderworkerset.x-k8s.io" (list "leaderworkersets")) }}
      {{- end }}
      {{- range $group, $names := $resources }}
      - {apiGroups: [{{ $group }}], apiVersions: ["*"], resources: {{ toJson $names }}, operations: [CREATE, UPDATE], scope: Namespaced}
      {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
