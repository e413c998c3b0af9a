# One model on one GPU for two tenants, each with a cache of its own. docs/start/quickstart.md walks through it.
# The tenants' keys are not here: make each with `kvscope key create`, or with your secrets manager.
apiVersion: kvscope.dev/v1alpha1
kind: Model
metadata:
  name: smol
spec:
  source:
    uri: hf://HuggingFaceTB/SmolLM2-360M-Instruct@main
---
apiVersion: kvscope.dev/v1alpha1
kind: CacheNamespace
metadata:
  name: chat
spec:
  modelRef: {name: smol}
  engine:
    maxModelLen: 8192
    blockSize: 32
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {nvidia.com/gpu: 1}
  podTemplate:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  rollout:
    maxSurge: 0  # No spare GPU is needed, at the price of a gap in service during a roll.
---
apiVersion: kvscope.dev/v1alpha1
kind: Tenant
metadata:
  name: acme
spec:
  apiKeys: [{secretRef: {name: acme-keys}}]
---
apiVersion: kvscope.dev/v1alpha1
kind: Tenant
metadata:
  name: globex
spec:
  apiKeys: [{secretRef: {name: globex-keys}}]
---
apiVersion: kvscope.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: everyone-private
spec:
  cacheNamespaceRef: {name: chat}
  tenantSelector: {}
  scope: Tenant
  budget: {guaranteed: 20%, limit: 75%}
