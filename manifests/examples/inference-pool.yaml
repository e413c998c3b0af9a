# `chat` behind a Gateway with the inference extension. The endpoint picker, `chat-epp`, is yours to install:
# docs/guides/replicas.md says how to set it so that one tenant's prompts do not steer another's requests.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: chat
spec:
  selector:
    matchLabels:
      kvscope.dev/cache-namespace: chat
      # The operator sets this to "false" on a pod that has not confirmed the newest policy.
      kvscope.dev/serving: "true"
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: chat-epp
    port: {number: 9002}
    failureMode: FailClose
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs: [{name: inference-gateway}]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: chat}]
      timeouts: {request: 30m}
