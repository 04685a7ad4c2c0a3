#!/usr/bin/env bash
# Compiles each CUDA source in the tree to the PTX beside it. It needs nvcc and
# ptxas (micromamba create -p DIR -c conda-forge cuda-nvcc), and no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
git ls-files --cached --others --exclude-standard '*.cu' | while read -r source; do
	ptx=${source%.cu}.ptx
	# The kernels use nothing new, so they are labelled for older drivers and GPUs
	# than nvcc still offers. ptxas checks that claim.
	{
		echo "// Code generated from $(basename "$source") by scripts/ptx.sh. DO NOT EDIT."
		nvcc -ptx -arch=compute_75 -fmad=false -o /dev/stdout "$source" |
			sed -e '/^\s*\/\//d' -e '/^\s*$/d' -e 's/^\.version .*/.version 7.0/' -e 's/^\.target .*/.target sm_50/'
	} >"$ptx"
	ptxas -arch=sm_90 -o /dev/null "$ptx"
done
