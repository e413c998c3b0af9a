# Both containers of router.yaml:
#   docker build -t REGISTRY/vllm-router:0.1.17 manifests/examples/router
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends haproxy && rm -rf /var/lib/apt/lists/* \
 && python -m pip install --no-cache-dir vllm-router==0.1.17
ENV PATH=$PATH:/usr/sbin
USER 65532:65532
