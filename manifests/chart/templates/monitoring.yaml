{{- define "kvscope.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (dict) .Values.monitoring.labels (include "kvscope.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvscope-operator
  {{- include "kvscope.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvscope.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      # The operator's `namespace` label names a resource's namespace, and must win over its own.
      honorLabels: true
{{- $serving := dict "name" "serving" "label" "cache-namespace" "port" "admin" }}
{{- range $job := list $serving (dict "name" "router" "label" "router" "port" "metrics") }}
{{- with $ }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvscope-{{ $job.name }}
  {{- include "kvscope.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: kvscope.dev/{{ $job.label }}, operator: Exists}
  podMetricsEndpoints:
    - port: {{ $job.port }}
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_kvscope_dev_{{ $job.label | replace "-" "_" }}]
          targetLabel: cache_namespace
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kvscope
  {{- include "kvscope.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvscope-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) .Values.monitoring.dashboardLabels (include "kvscope.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  kvscope.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
