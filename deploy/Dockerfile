# Keep the compiler's major version equal to your users'. Under another, only a record's wide wins are used.

FROM python:3.12-slim-bookworm AS base
RUN useradd --create-home autotune
COPY pyproject.toml README.md /src/
COPY autotune /src/autotune
RUN pip install --no-cache-dir /src && rm -r /src
ENTRYPOINT ["autotune"]

# tinygrad's GPU drivers also compile a little host code, so every image has clang.
FROM base AS clang
RUN apt-get update && apt-get install -y --no-install-recommends clang-19 libllvm19 && rm -r /var/lib/apt/lists/*
ENV CC=clang-19

# Debian 12's LLVM 19 aborts on gfx950 (MI350), so the AMD image takes conda-forge's.
FROM mambaorg/micromamba:2.0.5 AS llvm
ARG LLVM_VERSION=20
USER root
RUN micromamba create --yes --prefix /opt/llvm --override-channels --channel conda-forge libllvm${LLVM_VERSION}

# It compiles with LLVM. If your programs use ROCm's comgr, install autotune in their image instead.
FROM clang AS amd
ARG LLVM_VERSION=20
COPY --from=llvm /opt/llvm /opt/llvm
ENV LLVM_PATH=/opt/llvm/lib/libLLVM.so.${LLVM_VERSION}.1
USER autotune

FROM clang AS nvidia
# A driver refuses PTX from a newer CUDA than its own, which nvidia-smi shows.
ARG NVRTC_VERSION=12.8
COPY deploy/nvidia /opt/nvidia
RUN sh /opt/nvidia/install-nvrtc.sh ${NVRTC_VERSION} /opt/nvrtc
ENV LD_LIBRARY_PATH=/opt/nvrtc/lib CUDA_PATH=/opt/nvrtc
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER autotune

FROM clang AS cpu
USER autotune
