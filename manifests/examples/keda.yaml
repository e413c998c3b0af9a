# Scales `chat`, in the namespace `llm`, on how long requests wait for their turn at a full engine.
# It leaves out waits for a tenant's own budget, and the tenant that waits most, whose wait is its own backlog.
# Leave `replicas` out of the CacheNamespace in git.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef:
    apiVersion: kvscope.dev/v1alpha1
    kind: CacheNamespace
    name: chat
  minReplicaCount: 1
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to start, and the delay falls only then.
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
        # A pod that goes takes its cache along.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "0.5"  # The mean wait of a request, in seconds.
        query: |
          sum(
            sum by (tenant) (rate(kvscope_queued_seconds_total{namespace="llm", cache_namespace="chat", cause="engine-full"}[2m]))
            unless
            topk(1, sum by (tenant) (rate(kvscope_queued_seconds_total{namespace="llm", cache_namespace="chat", cause="engine-full"}[2m])))
          )
          /
          sum(
            sum by (tenant) (rate(kvscope_requests_total{namespace="llm", cache_namespace="chat"}[2m]))
            unless
            topk(1, sum by (tenant) (rate(kvscope_queued_seconds_total{namespace="llm", cache_namespace="chat", cause="engine-full"}[2m])))
          )
          > 0 or vector(0)
