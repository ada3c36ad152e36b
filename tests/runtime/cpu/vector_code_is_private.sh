#!/usr/bin/env bash
# The AVX-512 object must define no function that the linker could hand to code for older cores.
set -euo pipefail
symbols=$(nm --demangle --defined-only --extern-only "$1")
grep -q kAvx512Kernels <<<"$symbols"
! grep -E ' [TW] ' <<<"$symbols" | grep -v N_AVX3
