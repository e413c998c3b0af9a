# The kustomize base. An overlay's `images` and `namespace` are all that most installs need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - install.yaml
configurations:
  - kustomize-images.yaml
