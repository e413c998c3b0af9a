# The operator from its chart, and then a folder of kvscope resources from the repository that Flux was
# bootstrapped with. Flux reads kvscope's conditions as they are.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: kvscope
  namespace: flux-system
spec:
  url: https://git.example.com/platform/kvscope.git
  ref: {branch: main}
  interval: 10m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: kvscope
  namespace: flux-system
spec:
  interval: 10m
  releaseName: kvscope
  targetNamespace: kvscope-system
  install: {createNamespace: true}
  chart:
    spec:
      chart: manifests/chart
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: kvscope}
  values:
    image: {repository: registry.example.com/kvscope}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: llm
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./llm
  prune: true
  interval: 10m
  retryInterval: 30s  # Until the HelmRelease has brought the CRDs.
  # No `wait`: Flux applies no new commit during a health check, so a long roll would hold up a revocation.
