{{- /*
Whoever has `edit` in a namespace can already read its Secrets and run pods there. No role may write a
status: rollouts follow the digests recorded in it.
*/}}
{{- if and .Values.rbac.create .Values.rbac.aggregate (not .Values.watchNamespaces) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvscope-view
  labels:
    {{- include "kvscope.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kvscope.dev]
    resources: {{ include "kvscope.kinds" . }}
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvscope-edit
  labels:
    {{- include "kvscope.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kvscope.dev]
    resources: {{ include "kvscope.kinds" . }}
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [kvscope.dev]
    resources: [cachenamespaces/scale]
    verbs: [get, update, patch]
{{- end }}
