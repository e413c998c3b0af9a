{{- define "kvscope.watchRules" -}}
- apiGroups: [kvscope.dev]
  resources: {{ include "kvscope.kinds" . }}
  verbs: [list, watch]
- apiGroups: [kvscope.dev]
  resources: [models/status, adapters/status, tenants/status, sharingpolicies/status, cachenamespaces/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
# What the operator owns. A server-side apply that creates needs both create and patch.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
# Only a group's own pods may reach the ports on which they talk.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
# A patch hurries a new policy to a pod, or takes the pod out of the Service.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
# A Job that hashes a source gives its result in its log.
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "kvscope.homeRules" -}}
# Kubernetes cannot confine create to a name.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [kvscope-root-key]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [kvscope-operator]
  verbs: [get, patch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvscope.metadata" . | nindent 2 }}

{{- if .Values.rbac.create }}
{{- include "kvscope.grant" (dict "root" . "kind" "Role" "name" "kvscope-operator-home" "namespace" .Release.Namespace "rules" (include "kvscope.homeRules" .)) }}
{{- $rules := include "kvscope.watchRules" . }}
{{- range .Values.watchNamespaces }}
{{- include "kvscope.grant" (dict "root" $ "kind" "Role" "name" "kvscope-operator" "namespace" . "rules" $rules) }}
{{- else }}
{{- include "kvscope.grant" (dict "root" $ "kind" "ClusterRole" "name" "kvscope-operator" "rules" $rules) }}
{{- end }}
{{- end }}
