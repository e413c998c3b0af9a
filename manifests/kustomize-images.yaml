# Makes `images` also set KVSCOPE_RUNTIME_IMAGE, the image that the operator gives to pods and Jobs.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
