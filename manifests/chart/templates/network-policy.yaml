{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvscope.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvscope.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with an empty list of peers or ports would admit everything, so each is left out instead. */}}
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{port: 8080, protocol: TCP}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # A serving pod that cannot confirm its policy here leaves its Service.
    - ports: [{port: 8001, protocol: TCP}]
      to:
        - namespaceSelector: {}
          podSelector:
            matchExpressions:
              - {key: kvscope.dev/cache-namespace, operator: Exists}
    {{- range .Values.networkPolicy.egressPorts }}
    - ports: [{port: {{ . }}, protocol: TCP}]
    {{- end }}
    {{- with .Values.networkPolicy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
