#!/usr/bin/env bash
# Runs the kernels' tests for 64-bit ARM, with and without sdot, under emulation. That shows whether
# they are right, and nothing of their speed.
# It needs Debian with qemu-user, and .venv. What it downloads stays in .tools/arm64.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/.tools/arm64
qemu=$(command -v qemu-aarch64) || { echo "Install qemu-user first." >&2; exit 1; }

# With a state of its own, apt needs no root, and takes every dependency for missing.
fetch_python() {
  mkdir -p "$root"/apt/{lists,archives}/partial
  touch "$root/apt/status"
  local apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=true
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
    -o APT::Sandbox::User="$(id -un)"
  )
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
  for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
  done
}

python() {
  PYTHONPATH=$root/site:$PWD/app "$qemu" -L "$root" -cpu "$1" "$root/usr/bin/python3" -s "${@:2}"
}

fetch_wheels() {
  local version
  version=$(python cortex-a72 -c 'import sysconfig; print(sysconfig.get_python_version())')
  .venv/bin/pip install -q -c constraints.txt --target "$root/site" --python-version "$version" \
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 filelock ml-dtypes msgspec numba pytest pytest-asyncio \
    safetensors
}

[[ -e $root/usr/bin/python3 ]] || fetch_python
[[ -d $root/site/numba ]] || fetch_wheels

# Numba is told the processor, since /proc/cpuinfo is the host's.
for pair in cortex-a72:portable neoverse-n1:neon-dot; do
  NUMBA_CPU_NAME=${pair%:*} NUMBA_CPU_FEATURES=+neon EXPECTED_KERNELS=${pair#*:} \
    python "${pair%:*}" -m pytest -q -p no:cacheprovider -o addopts=--import-mode=importlib \
    --noconftest -p tests.support.cache_dir tests/runners/cpu/test_kernels.py "$@"
done
