---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: jobcache-agent
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - patch
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - jobcache
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - get
- apiGroups:
  - jobcache.dev
  resources:
  - cacheentries
  verbs:
  - create
  - delete
  - list
  - watch
- apiGroups:
  - jobcache.dev
  resources:
  - cacheentries/status
  verbs:
  - update
- apiGroups:
  - jobcache.dev
  resources:
  - nodecaches
  verbs:
  - create
  - list
  - update
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: jobcache-agent
  namespace: default
rules:
- apiGroups:
  - events.k8s.io
  resources:
  - events
  verbs:
  - create
  - patch
