# docs/start/install.md describes each value.

# A placeholder: no image is published. Build manifests/Dockerfile and push it to your registry.
image:
  repository: kvscope
  tag: ""  # The chart's appVersion by default.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Empty watches the whole cluster. With a list, the operator gets Roles there and no ClusterRole.
watchNamespaces: []

crds:
  install: true
rbac:
  create: true
  # Adds the five kinds to the built-in view, edit and admin roles. Only in a cluster-wide install.
  aggregate: true

settings:
  runtimeImage: ""  # The operator's own image by default.
  engineImage: ""
  routerImage: ""
  allowedEndpoints: ["*"]
  plainHttpRegistries: []
  resyncSeconds: 60
  logFormat: json
  logLevel: info

replicas: 1
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
# Names no user, so that OpenShift can assign one. Elsewhere it is the image's, 65532.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

networkPolicy:
  enabled: false
  # Who may read the operator's metrics, as NetworkPolicy peers. Empty admits nobody.
  metricsFrom: []
  # TCP ports open to any address: the API server, hubs, registries, stores and token issuers.
  egressPorts: [443, 6443]
  extraEgress: []

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitors: false
  alerts: false
  # Labels by which your Prometheus selects PodMonitors and PrometheusRules.
  labels: {}
  interval: 30s
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  dashboardLabels: {grafana_dashboard: "1"}
