{{- /* What all of these webhooks share. They fail open, so that a restore or a sync never depends on the controller. */}}
{{- define "jobcache.validatingWebhook" -}}
clientConfig:
  service: {name: jobcache-controller, namespace: {{ (first .).Release.Namespace }}, path: /validate/{{ last . }}, port: 443}
failurePolicy: Ignore
sideEffects: None
timeoutSeconds: 3
admissionReviewVersions: [v1]
{{- end }}

{{- /* CEL: whether a key of an object's or a template's metadata mentions jobcache, other than on the chart's own pods. */}}
{{- define "jobcache.mentioned" -}}
[{{ . }}.?metadata.?labels.orValue({}), {{ . }}.?metadata.?annotations.orValue({})].exists(keys,
  keys.exists(key, key.matches('(?i)^job[-_.]?cache') && key != 'jobcache.dev/sources-checksum'))
{{- end }}

{{- /* Where the kinds below keep their templates: the paths from the object, and the lists whose elements have one. */}}
{{- $templates := list "spec.?template" "spec.?jobTemplate" "spec.?jobTemplate.?spec.?template"
  "spec.?leaderWorkerTemplate.?leaderTemplate" "spec.?leaderWorkerTemplate.?workerTemplate"
  "spec.?headGroupSpec.?template" "spec.?rayClusterSpec.?headGroupSpec.?template" }}
{{- $lists := list "spec.?replicatedJobs" "spec.?tasks" "spec.?workerGroupSpecs" "spec.?rayClusterSpec.?workerGroupSpecs" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "jobcache.metadata" "jobcache" | nindent 2 }}
webhooks:
  - name: jobcaches.jobcache.dev
    {{- include "jobcache.validatingWebhook" (list . "jobcache") | nindent 4 }}
    rules:
      - {apiGroups: [jobcache.dev], apiVersions: [v1alpha1], resources: [jobcaches], operations: [CREATE, UPDATE], scope: Namespaced}
    matchConditions:
      - name: new-spec
        expression: request.operation == 'CREATE' || object.spec != oldObject.spec

  - name: workloads.jobcache.dev
    {{- include "jobcache.validatingWebhook" (list . "metadata") | nindent 4 }}
    rules:
      {{- range $group, $resources := dict
        "" (list "replicationcontrollers")
        "apps" (list "deployments" "statefulsets" "daemonsets" "replicasets")
        "batch" (list "jobs" "cronjobs")
        "jobcache.dev" (list "jobcaches")
        "jobset.x-k8s.io" (list "jobsets")
        "leaderworkerset.x-k8s.io" (list "leaderworkersets")
        "batch.volcano.sh" (list "jobs")
        "ray.io" (list "rayclusters" "rayjobs")
        "kubeflow.org" (list "pytorchjobs" "tfjobs" "mpijobs")
        "argoproj.io" (list "rollouts") }}
      - {apiGroups: [{{ quote $group }}], apiVersions: ["*"], resources: {{ toJson $resources }}, operations: [CREATE, UPDATE], scope: Namespaced}
      {{- end }}
    matchConditions:
      # Nobody would see a warning about what a controller makes.
      - name: has-no-controller
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))"
      - name: mentions-jobcache
        expression: >-
          ([dyn(object)]
          {{- range $templates }}
          + [dyn(object.?{{ . }}.orValue({}))]
          {{- end }}
          {{- range $lists }}
          + object.?{{ . }}.orValue([]).map(element, dyn(element.?template.orValue({})))
          {{- end }}
          + object.?spec.?replicatedJobs.orValue([]).map(job, dyn(job.?template.?spec.?template.orValue({})))
          {{- range list "pytorch" "tf" "mpi" }}
          + object.?spec.?{{ . }}ReplicaSpecs.orValue({}).map(role, dyn(object.spec.{{ . }}ReplicaSpecs[role].?template.orValue({})))
          {{- end }}
          ).exists(part, {{ include "jobcache.mentioned" "part" | nindent 10 }})

  # A labelled pod gets its warnings from the mutating webhook, which saves it a call.
  - name: pods.jobcache.dev
    {{- include "jobcache.validatingWebhook" (list . "metadata") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: DoesNotExist}
    matchConditions:
      - name: unowned-and-mentions-jobcache
        expression: >-
          !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) &&
          {{- include "jobcache.mentioned" "object" | nindent 10 }}

  - name: relabelled-pods.jobcache.dev
    {{- include "jobcache.validatingWebhook" (list . "metadata") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: jobcache.dev/use, operator: Exists}
    matchConditions:
      - name: sets-the-label
        expression: >-
          object.metadata.?labels[?'jobcache.dev/use'].hasValue() &&
          object.metadata.?labels[?'jobcache.dev/use'] != oldObject.metadata.?labels[?'jobcache.dev/use']
