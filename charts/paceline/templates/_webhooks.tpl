{{- define "paceline.webhooks" }}
  {{- /* A mistyped value reaches the webhook too, which says so. */}}
  {{- $labelled := "{matchExpressions: [{key: paceline/inject, operator: Exists}, {key: paceline/inject, operator: NotIn, values: [disabled]}]}" }}
  {{- range $chooser := list "workload" "namespace" "injected" }}
  {{- range $event := list "inject" "suspend" }}
  - name: {{ $chooser }}.{{ $event }}.paceline.internal
    {{- /* The selectors keep every other object away from it, also while it is down. */}}
    {{- if eq $chooser "workload" }}
    objectSelector: {{ $labelled }}
    {{- else if eq $chooser "namespace" }}
    namespaceSelector: {{ $labelled }}
    objectSelector: {matchExpressions: [{key: paceline/inject, operator: DoesNotExist}]}
    {{- end }}
    {{- /* A job that asked for the agent must not silently run without it, but a queue must be able to suspend it. */}}
    failurePolicy: {{ eq $event "inject" | ternary "Fail" "Ignore" }}
    sideEffects: NoneOnDryRun
    admissionReviewVersions: [v1]
    clientConfig: {{ toJson $.clientConfig }}
    matchConditions:
      - name: has-a-new-spec-or-choice
        expression: >-
          oldObject == null || object.spec != oldObject.spec ||
          object.metadata.?labels[?'paceline/inject'] != oldObject.metadata.?labels[?'paceline/inject']
      {{- if eq $chooser "namespace" }}
      {{- /* An ordinary Job must not depend on the webhook. launcher/src/webhook/training.rs has the whole rule. */}}
      - name: may-be-training
        expression: >-
          request.kind.group.endsWith('kubeflow.org') ||
          (request.kind.group == 'batch' ? [object.spec.template] :
          request.kind.kind == 'JobSet' ? object.spec.?replicatedJobs.orValue([]).map(it, it.?template.?spec.?template.orValue({})) :
          object.spec.?tasks.orValue([]).map(it, it.?template.orValue({}))).exists(pod,
          pod.?spec.?containers.orValue([]).exists(it, (it.?command.orValue([]) + it.?args.orValue([])).join(' ').matches(
          r'(?s)torchrun\s|torch\.distributed\.(run|launch)|deepspeed\s.*\.py|accelerate(\s+|\.commands\.)launch|^/paceline/agent ')))
      {{- else if eq $chooser "injected" }}
      {{- /* Whatever the labels say by now, `kubectl apply` would take away only half of the agent. */}}
      - name: has-the-agent-from-here
        expression: >-
          oldObject.metadata.?annotations[?'paceline/webhook'].hasValue() ||
          oldObject.spec.?jobTemplate.orValue(oldObject).?spec.?template.?metadata.?labels[?'paceline/peers'].hasValue() ||
          (object.metadata.?labels[?'paceline/inject'].orValue('') == 'disabled' &&
          oldObject.spec.?jobTemplate.?spec.?template.?metadata.?labels[?'paceline/job'].hasValue())
      {{- end }}
      - name: is-this-event
        expression: >-
          {{ eq $event "suspend" }} == (oldObject != null &&
          (object.spec.?suspend.orValue(false) || object.spec.?runPolicy.?suspend.orValue(false)) !=
          (oldObject.spec.?suspend.orValue(false) || oldObject.spec.?runPolicy.?suspend.orValue(false)))
      - name: is-not-made-by-another-workload
        expression: >-
          !has(object.metadata.ownerReferences) || !object.metadata.ownerReferences.exists(owner,
          owner.kind in ['JobSet', 'TrainJob', 'MPIJob', 'LeaderWorkerSet', 'Pod'])
    rules:
      {{- $resources := dict "batch" (eq $chooser "namespace" | ternary (list "jobs") (list "jobs" "cronjobs")) "kubeflow.org" (list "tfjobs" "pytorchjobs" "jaxjobs" "mpijobs") }}
      {{- $_ := merge $resources (dict "jobset.x-k8s.io" (list "jobsets") "trainer.kubeflow.org" (list "trainjobs") "batch.volcano.sh" (list "jobs")) }}
      {{- if ne $chooser "namespace" }}
      {{- $_ := merge $resources (dict "apps" (list "statefulsets") "leaderworkerset.x-k8s.io" (list "leaderworkersets")) }}
      {{- end }}
      {{- range $group, $names := $resources }}
      - {apiGroups: [{{ $group }}], apiVersions: ["*"], resources: {{ toJson $names }}, operations: [{{ if ne $chooser "injected" }}CREATE, {{ end }}UPDATE], scope: Namespaced}
      {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
