# A Tenant for each LiteLLM team. It needs no key of its own.
apiVersion: kvscope.dev/v1alpha1
kind: Tenant
metadata: {name: search, labels: {via: litellm}}
spec:
  externalIDs: [0b9f3c1e-7a52-4d0c-9c55-2f6f1d8a4e01]  # The team's id
---
apiVersion: kvscope.dev/v1alpha1
kind: Tenant
metadata: {name: support, labels: {via: litellm}}  # Made with "team_id": "support", so its name is enough.
spec: {}
---
apiVersion: kvscope.dev/v1alpha1
kind: SharingPolicy
metadata: {name: litellm-teams}
spec:
  cacheNamespaceRef: {name: chat}
  tenantSelector: {matchLabels: {via: litellm}}
