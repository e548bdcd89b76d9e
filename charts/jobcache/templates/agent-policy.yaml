{{/* RBAC cannot say "only your own node". The API server puts the node's name in each agent's token. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "jobcache.metadata" "jobcache-agent" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [jobcache.dev], apiVersions: ["*"], resources: [cacheentries, cacheentries/status, nodecaches], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes], operations: [UPDATE]}
      - {apiGroups: [events.k8s.io], apiVersions: ["*"], resources: [events], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:jobcache-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: kind, expression: request.kind.kind}
    - name: now
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object)"
    - name: before
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject)"
  validations:
    - message: an agent may write only its own node's objects
      reason: Forbidden
      expression: >-
        variables.node != '' && variables.node == (
          variables.kind == 'CacheEntry' ? variables.before.spec.nodeName :
          variables.kind in ['Node', 'NodeCache'] ? variables.before.metadata.name :
          variables.before.regarding.kind == 'Node' ? variables.before.regarding.name : '')
    - message: an agent may create a CacheEntry only under its own node's name, and may neither request a prefetch nor set annotations
      reason: Forbidden
      expression: >-
        variables.kind != 'CacheEntry' || request.operation != 'CREATE' ||
        !has(variables.now.spec.requestedBy) && !has(variables.now.metadata.finalizers) &&
        !has(variables.now.metadata.annotations) &&
        (size(variables.node) > 220 || variables.now.metadata.name == variables.node + '.' + variables.now.spec.key)
    - message: on its Node, an agent may only remove jobcache's start-up taints
      reason: Forbidden
      expression: >-
        variables.kind != 'Node' ||
        variables.now.spec.?taints.orValue([]) == variables.before.spec.?taints.orValue([]).filter(t,
          !(t.key in ['jobcache.dev/agent-not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/jobcache']))
        {{- range list "spec.?podCIDR" "spec.?podCIDRs" "spec.?providerID" "spec.?unschedulable" "spec.?configSource" "spec.?externalID" "metadata.?labels" "metadata.?annotations" "metadata.?finalizers" "metadata.?ownerReferences" }}
        && variables.now.{{ . }} == variables.before.{{ . }}
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "jobcache.metadata" "jobcache-agent" | nindent 2 }}
spec:
  policyName: jobcache-agent
  validationActions: [Deny]
