#!/bin/sh
# Prints /etc/autotune/worker.env. A service inherits nothing from a shell, so this hands it the Redis URL, and the
# compilers that tinygrad would use in this one.
set -eu
: "${AUTOTUNE_REDIS_URL:?set it to the URL that the workers are to use}"
compiler=$(command -v "${CC:-clang}") || { echo "${CC:-clang} was not found; install clang, or set CC" >&2; exit 1; }
export CC="$compiler"
for name in AUTOTUNE_REDIS_URL CC DEV ROCM_PATH COMGR_PATH COMGR_3_PATH LLVM_PATH CUDA_PATH NVRTC_PATH LD_LIBRARY_PATH; do
  if value=$(printenv "$name"); then
    printf '%s="%s"\n' "$name" "$(printf %s "$value" | sed 's/["\\$`]/\\&/g')"
  fi
done
