# One image for the operator, the pods' fetcher and runtime, and the Jobs. From the repository's root:
#   docker build -f manifests/Dockerfile -t REGISTRY/kvscope:0.1.0 .
FROM docker.io/library/python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Only the sandbox and the simulator need these, and they are large.
ARG LEFT_OUT="matplotlib|numpy|py-rattler|uv"
WORKDIR /source

COPY pyproject.toml manifests/constraints.txt ./
# The first also pins the build backend under an older pip, the second under a newer one.
ENV PIP_CONSTRAINT=/source/constraints.txt PIP_BUILD_CONSTRAINT=/source/constraints.txt
RUN python -m venv --without-pip /opt/kvscope \
 && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
  | grep -Ev "^($LEFT_OUT)[<>=]" >requirements.txt \
 && python -m pip --python /opt/kvscope/bin/python install -r requirements.txt

COPY . ./
RUN python -m pip --python /opt/kvscope/bin/python install --no-deps .

FROM docker.io/library/python:3.11-slim
LABEL org.opencontainers.image.title="kvscope" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/kvscope /opt/kvscope
ENV PATH=/opt/kvscope/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["kvscope"]
CMD ["operator"]
