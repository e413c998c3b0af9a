# Two Applications: the operator, and a folder of kvscope resources. Add ../gitops/argocd-cm.yaml to Argo CD
# first, or it takes every kvscope resource for healthy.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kvscope
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/kvscope.git
    targetRevision: main
    path: manifests/chart
    helm:
      valuesObject:
        image: {repository: registry.example.com/kvscope}
  destination: {server: "https://kubernetes.default.svc", namespace: kvscope-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: llm
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/clusters.git
    targetRevision: main
    path: llm
  destination: {server: "https://kubernetes.default.svc", namespace: llm}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    # Until the other Application has brought the CRDs.
    retry:
      limit: 10
      backoff: {duration: 10s, factor: 2, maxDuration: 3m}
