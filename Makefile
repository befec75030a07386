PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin
# Without bytecode each process would compile every test, and idle threads of OpenBLAS would spin.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest

# With a GPU, serving needs torch. Apple's processors have one.
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 || [ "$$(uname -sm)" = "Darwin arm64" ] && echo yes)

.PHONY: serve torch test test-slow agents image lint docs dashboard constraints

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: .venv/installed$(if $(HAS_GPU),-torch)
	@exec $(BIN)/briskgate serve $(ARGS)

# For other architectures, tune, prune and compare.
torch: .venv/installed-torch

# More processes than cores, since many tests mostly wait. tests/conftest.py sets the order.
test: .venv/installed-dev
	@scripts/get-test-programs.sh
	$(PYTEST) -n 4 --dist loadfile --no-loadscope-reorder -m "not slow"

# For a change to the kernels, to rounding, or to the API's schema.
test-slow: .venv/installed-dev
	$(PYTEST) -n 2 --dist loadfile -m slow
	scripts/test-other-kernels.sh $(BIN)/pytest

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
