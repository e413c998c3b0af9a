{{/*
Names are fixed, not taken from the release: Helm then refuses a second operator for the same namespaces,
which would fight the first.
*/}}

{{- define "kvscope.selector" -}}
app.kubernetes.io/name: kvscope
app.kubernetes.io/component: operator
{{- end }}

{{- define "kvscope.labels" -}}
{{ include "kvscope.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "kvscope.metadata" -}}
name: kvscope-operator
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvscope.labels" . | nindent 2 }}
{{- end }}

{{- define "kvscope.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "kvscope.kinds" -}}
[models, adapters, tenants, sharingpolicies, cachenamespaces]
{{- end }}

{{/* A role for the operator and its binding. Takes root, kind, name, rules and, for a Role, namespace. */}}
{{- define "kvscope.grant" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- include "kvscope.grantMetadata" . | nindent 2 }}
rules:
  {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- include "kvscope.grantMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: kvscope-operator
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- define "kvscope.grantMetadata" -}}
name: {{ .name }}
{{- with .namespace }}
namespace: {{ . | quote }}
{{- end }}
labels:
  {{- include "kvscope.labels" .root | nindent 2 }}
{{- end }}
