# Targets: `serve` (the default), `cuda` and `train`. It needs BuildKit, which is the default from
# Docker 23, or Buildah. The old builder stops at `COPY --chmod`, and builds every stage before it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore

# The base image's pip fills a venv that has no pip of its own.
FROM base AS installer
RUN python -m venv --without-pip /opt/seqserve
ENV PIP_PYTHON=/opt/seqserve/bin/python
COPY deploy/requirements /requirements

FROM installer AS compiler
# Debian drops superseded versions from its archive, so a pinned g++ would stop installing.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
RUN pip install --no-deps --requirement /requirements/build.txt
ENV PATH=/opt/seqserve/bin:$PATH
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel .

# The compiler brings `strip`.
FROM compiler AS serve-packages
RUN pip install --no-deps --no-compile --requirement /requirements/serve.txt
COPY --from=wheel /wheel /wheel
COPY deploy/slim.sh deploy/import_all.py /
RUN pip install --no-deps --no-compile /wheel/*.whl && pip check && sh /slim.sh \
    && /opt/seqserve/bin/python /import_all.py

# onnxruntime-gpu stands in for onnxruntime, and brings CUDA and cuDNN as Python packages.
FROM installer AS cuda-packages
RUN pip install --no-deps --requirement /requirements/cuda.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl

FROM installer AS train-packages
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --requirement /requirements/train.txt \
    && pip install --no-deps --index-url "$TORCH_INDEX" torch==2.13.0
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check

FROM base AS runtime
# A new volume takes its owner from this folder.
RUN useradd --uid 10001 --user-group --create-home seqserve \
    && install --directory --owner seqserve --group seqserve /models
ENV PATH=/opt/seqserve/bin:$PATH
USER 10001:10001
WORKDIR /home/seqserve
ENTRYPOINT ["seqserve"]

FROM runtime AS train
COPY --from=train-packages /opt/seqserve /opt/seqserve
CMD ["demo", "--out", "/models"]

FROM runtime AS server
ENV SEQSERVE_HOST=0.0.0.0 \
    SEQSERVE_PORT=8000 \
    SEQSERVE_MODELS=/models
# gRPC listens once SEQSERVE_GRPC_PORT is set, as Compose and the manifests do.
EXPOSE 8000 8001
COPY --chmod=644 deploy/healthcheck.py /opt/healthcheck.py
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-S", "/opt/healthcheck.py"]
CMD ["serve"]

FROM server AS cuda
ENV SEQSERVE_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-packages /opt/seqserve /opt/seqserve

FROM server AS serve
COPY --from=serve-packages /opt/seqserve /opt/seqserve
