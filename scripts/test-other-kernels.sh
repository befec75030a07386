#!/usr/bin/env bash
# Runs the CPU runner's tests on the forms of its kernels that this processor would not choose.
set -euo pipefail
pytest=$1

NUMBA_CPU_NAME=generic "$pytest" -q -p no:cacheprovider tests/runners/cpu &
portable=$!
status=0
if grep -qs avx512_vnni /proc/cpuinfo; then
  NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma "$pytest" -q tests/runners/cpu || status=$?
fi
wait "$portable"
exit "$status"
