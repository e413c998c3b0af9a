# Callers reach the serving port of `chat`. Its admin port, whose metrics name every tenant, is open only to
# the operator and Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chat
spec:
  podSelector:
    matchLabels: {kvscope.dev/cache-namespace: chat}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
    - ports: [{port: 8001, protocol: TCP}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kvscope-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kvscope, app.kubernetes.io/component: operator}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
---
# With routing.affinity, callers reach the router instead. If you narrow the first rule above, move it here, and
# admit the router's pods there.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chat-haproxy
spec:
  podSelector:
    matchLabels: {kvscope.dev/router: chat}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
    - ports: [{port: 8001, protocol: TCP}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
