# A record serves only programs with the worker's compiler and its major version: keep these equal to your users'.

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

# It compiles with LLVM. If your programs use ROCm's comgr, install autotune in their image instead.
FROM clang AS amd
USER autotune

FROM clang AS nvidia
RUN pip install --no-cache-dir nvidia-cuda-nvrtc-cu12
ENV NVRTC_PATH=/usr/local/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER autotune

FROM clang AS cpu
USER autotune
