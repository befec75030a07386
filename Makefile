PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin

# With a GPU, serving needs torch. Apple's processors have one.
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 || [ "$$(uname -sm)" = "Darwin arm64" ] && echo yes)

.PHONY: serve torch test agents image lint docs dashboard constraints

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: .venv/installed$(if $(HAS_GPU),-torch)
	@exec $(BIN)/briskgate serve $(ARGS)

# For other architectures, tune, prune and compare.
torch: .venv/installed-torch

test: .venv/installed-dev
	@scripts/get-test-programs.sh
	scripts/test.sh $(BIN)/pytest

# Needs Linux and npm.
agents: .venv/installed-dev
	scripts/test-agents.sh $(BIN)/pytest

# Needs root, buildah and debootstrap.
image: .venv/installed-dev
	scripts/test-image.sh $(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m scripts.settings_tables
	$(BIN)/python -m scripts.speed_chart

dashboard: .venv/installed-dev
	$(BIN)/python -m grafana

# Pins what is installed in .venv, less the CUDA libraries, which torch pins itself.
constraints: .venv/installed-dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' \
		| grep -Eiv '^(nvidia-|cuda-|triton=)' > constraints.txt

# Compiling every module of every package would take longer than the install.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Briskgate needs Python 3.11 or later. Name one with: make PYTHON=python3.12 ...")'
	@[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e .
	@touch $@

.venv/installed-torch: .venv/installed
	scripts/install-torch.sh
	@touch $@

.venv/installed-dev: .venv/installed-torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@
