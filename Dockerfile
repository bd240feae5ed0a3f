# Two images. docs/operations.md says how to run them.
#   docker build --target trtllm -t loraplex:trtllm .
#   docker build --target native -t loraplex:native .

ARG TRTLLM_VERSION=1.2.1


FROM python:3.12-slim AS wheel
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY adapters adapters
COPY engines engines
COPY app app
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist .


FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION} AS trtllm
# TensorRT-LLM pins these, so fail rather than let pip replace one.
RUN --mount=from=wheel,source=/dist,target=/dist \
    python3 -m pip list --format freeze > /tmp/installed.txt \
    && grep -E '^(fastapi|llguidance|numpy|torch|transformers)==' /tmp/installed.txt > /tmp/keep.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/keep.txt /dist/loraplex-*.whl obstore
RUN useradd --create-home --uid 10001 loraplex && install -d -o loraplex /cache
USER 10001
WORKDIR /home/loraplex
# The workers write to the working folder and to these caches, so all must be the user's own.
ENV HF_HOME=/cache/huggingface \
    FLASHINFER_WORKSPACE_BASE=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    LORAPLEX_ENGINE=trtllm \
    LORAPLEX_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["sh", "-c", "url=127.0.0.1:${LORAPLEX_PORT:-8000}/health; curl -fsS --noproxy '*' http://$url || curl -fsSk --noproxy '*' https://$url || exit 1"]
# TensorRT cannot be imported without the library paths that NVIDIA's script sets. The script then
# execs, so signals reach the server.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "loraplex"]
CMD ["--help"]


FROM python:3.12-slim AS native
# The first start compiles the CPU's kernels, or Triton's launcher for the GPU's.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/dist,target=/dist \
    --mount=source=constraints.txt,target=/constraints.txt \
    python3 -m pip install --no-cache-dir --constraint /constraints.txt /dist/loraplex-*.whl obstore
RUN useradd --create-home --uid 10001 loraplex && install -d -o loraplex /cache
USER 10001
WORKDIR /home/loraplex
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    XDG_CACHE_HOME=/cache \
    LORAPLEX_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["sh", "-c", "url=127.0.0.1:${LORAPLEX_PORT:-8000}/health; curl -fsS --noproxy '*' http://$url || curl -fsSk --noproxy '*' https://$url || exit 1"]
ENTRYPOINT ["loraplex"]
CMD ["--help"]
