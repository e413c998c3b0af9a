# Scales `chat`, in the namespace `llm`, on the requests that its engines run or queue. A request that waits
# for its tenant's budget is in neither count, so a tenant at its limit cannot buy itself more pods.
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
        # A pod that goes takes its cache along.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "32"  # For each pod.
        query: |
          sum(vllm:num_requests_running{namespace="llm", cache_namespace="chat"})
            + sum(vllm:num_requests_waiting{namespace="llm", cache_namespace="chat"})
