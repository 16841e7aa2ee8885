#!/bin/sh
# Regenerates the PTX beside each kernel's source. Set NVCC if nvcc is not on the path.
#
# A driver refuses PTX from a toolkit newer than itself, so this takes CUDA 12.0 only:
#   micromamba create -p ./cuda -c conda-forge cuda-nvcc-tools=12.0 cuda-nvcc-impl=12.0 \
#       cuda-nvcc-dev_linux-64=12.0 cuda-cudart-dev=12.0
set -eu
nvcc=${NVCC:-nvcc}
if ! "$nvcc" --version | grep -q 'release 12\.0,'; then
    echo "$nvcc is not from CUDA 12.0; see the top of $0" >&2
    exit 1
fi
kernels=$(dirname "$0")
compile() {
    "$nvcc" --ptx --std=c++17 --gpu-architecture="$2" --ftz=false --Werror=all-warnings \
        --output-file "$3" "$1"
}
for source in "$kernels"/*.cu; do
    compile "$source" compute_70 "${source%.cu}.ptx"
done
compile "$kernels/copy.cu" compute_90 "$kernels/copy_90.ptx"
