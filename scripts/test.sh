#!/usr/bin/env bash
# Runs the tests. Those of the kernels' other forms run beside them, or a core would idle.
set -euo pipefail
pytest=$1
unset PYTHONDONTWRITEBYTECODE # or each process would compile every test
export OPENBLAS_NUM_THREADS=1 # its idle threads would spin on cores that other tests need

log=$(mktemp)
trap 'rm -f "$log"' EXIT
set -m # so that the job has a process group, which an interrupt ends as a whole
"$(dirname "$0")/test-other-kernels.sh" "$pytest" >"$log" 2>&1 </dev/null &
others=$!
set +m
trap 'kill -- "-$others"' INT TERM

# More processes than cores, since many tests mostly wait. tests/conftest.py sets the order.
status=0
"$pytest" -n 4 --dist loadfile --no-loadscope-reorder || status=$?
wait "$others" || status=$?
cat "$log"
exit "$status"
