# Keep the compiler's major version equal to your users'. Under another, only a record's wide wins are used.
ARG ROCM_VERSION=7.2.4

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

# Debian 12's LLVM 19 aborts on gfx950 (MI350), so this image takes conda-forge's.
FROM mambaorg/micromamba:2.9.0 AS llvm
ARG LLVM_VERSION=20
USER root
RUN micromamba create --yes --prefix /opt/llvm --override-channels --channel conda-forge libllvm${LLVM_VERSION}

# For programs on machines without ROCm, where tinygrad compiles with LLVM.
FROM clang AS amd-llvm
ARG LLVM_VERSION=20
COPY --from=llvm /opt/llvm /opt/llvm
ENV LLVM_PATH=/opt/llvm/lib/libLLVM.so.${LLVM_VERSION}.1
USER autotune

# For programs on machines with ROCm, where tinygrad compiles with its comgr.
FROM rocm/dev-ubuntu-24.04:${ROCM_VERSION} AS amd-rocm
RUN apt-get update && apt-get install -y --no-install-recommends clang-19 python3-venv && rm -r /var/lib/apt/lists/*
RUN useradd --create-home autotune && python3 -m venv /opt/autotune
COPY pyproject.toml README.md /src/
COPY autotune /src/autotune
RUN /opt/autotune/bin/pip install --no-cache-dir /src && rm -r /src
# DEV names the compiler, so that a comgr that does not load is an error, and not a quiet change to LLVM.
ENV PATH=/opt/autotune/bin:$PATH CC=clang-19 DEV=AMD:HIP
ENTRYPOINT ["autotune"]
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
