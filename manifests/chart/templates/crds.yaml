{{- /* A template, because Helm never upgrades what is in crds/. Each CRD is marked to outlive the release. */}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
