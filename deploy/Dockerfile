# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t automl-compress:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t automl-compress:cuda .
# Ray joins only nodes with the same Python, down to the patch release, so both share this base.
ARG PYTHON_IMAGE=python:3.11.13-slim-bookworm

# For the gguf format, which runs llama.cpp on the processors in both images.
FROM mambaorg/micromamba:2 AS llama
USER root
RUN micromamba create --yes --prefix /opt/llama.cpp --channel conda-forge 'llama.cpp=9222=cpu*' --always-copy

FROM ${PYTHON_IMAGE} AS base
COPY --from=llama /opt/llama.cpp /opt/llama.cpp
# KubeRay's health probes run wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 automl
ENV PATH=${PATH}:/opt/llama.cpp/bin \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/automl

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS cuda
# torch hands some operations to Triton, which compiles a small C module on first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# These wheels hold the CUDA libraries; the host supplies the driver, release 580 or newer.
RUN pip install torch==2.14.1 torchvision==0.29.1
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install "$(echo /wheel/*.whl)[gpu,torchvision,timm,hf,gguf]"
# GKE mounts the driver under /usr/local/nvidia, and sets no variable.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin
USER 1000:1000
CMD ["automl", "--help"]

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.14.1 torchvision==0.29.1
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install "$(echo /wheel/*.whl)[cpu,torchvision,timm,hf,gguf]"
USER 1000:1000
CMD ["automl", "--help"]
