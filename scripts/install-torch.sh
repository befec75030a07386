#!/bin/sh
# Installs torch in .venv. PyPI's for Linux brings gigabytes of CUDA, so a machine without an
# NVIDIA GPU gets the CPU build: from the configured index if it has one, else from PyTorch's.
set -eu

if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
  torch="$(grep '^torch==' constraints.txt)+cpu"
  echo "No NVIDIA GPU found: installing $torch"
  .venv/bin/pip install --no-deps "$torch" 2>/dev/null ||
    .venv/bin/pip install --no-deps --retries 1 "$torch" \
      --index-url https://download.pytorch.org/whl/cpu ||
    echo "The CPU build is out of reach, so PyPI's much larger build will be installed." >&2
fi
.venv/bin/pip install -c constraints.txt -e '.[tune]'
