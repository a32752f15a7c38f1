#!/bin/sh
# Runs autotune with --device=DEVICE:all. A DEVICE of `auto` is tinygrad's own choice: NV where that opens, else CUDA.
# Usage: on-all-cards.sh DEVICE worker [FLAGS]
set -eu
device=$1
shift
if [ "$device" = auto ]; then
  device=$(python -c 'from tinygrad import Device; print(Device.DEFAULT)')
  case $device in
    NV | CUDA) ;;
    *) echo "no NVIDIA GPU opens, so tinygrad chose $device; to see why: autotune doctor --device CUDA" >&2; exit 1 ;;
  esac
fi
exec autotune "$@" "--device=$device:all"
