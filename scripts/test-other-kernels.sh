#!/usr/bin/env bash
# Runs the CPU runner's tests on the forms of its kernels that this processor would not choose.
set -euo pipefail
pytest=$1

# The form that must result, the processor, its features, and the tests.
run_as() {
  EXPECTED_KERNELS=$1 NUMBA_CPU_NAME=$2 NUMBA_CPU_FEATURES=$3 "$pytest" -q -p no:cacheprovider \
    "${@:4}"
}

quick=(tests/runners/cpu/test_{kernels,bit_identity}.py -k "kernels or llama")
run_as portable generic "" "${quick[@]}" &
portable=$!
status=0
if grep -Eqs 'avx512bw|avx_vnni' /proc/cpuinfo; then
  run_as avx2 haswell +avx2,+fma "${quick[@]}" || status=$?
fi
if grep -qs avx512_vnni /proc/cpuinfo; then
  run_as avx512 skylake-avx512 +avx2,+fma,+avx512f,+avx512bw "${quick[0]}" || status=$?
fi
wait "$portable"
exit "$status"
