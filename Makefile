PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: serve test agents lint docs dashboard constraints

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: .venv/installed
	@exec $(BIN)/briskgate serve $(ARGS)

test: .venv/installed-dev
	@scripts/get-test-programs.sh
	scripts/test.sh $(BIN)/pytest

# Needs Linux and npm.
agents: .venv/installed-dev
	scripts/test-agents.sh $(BIN)/pytest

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

.venv/installed: pyproject.toml constraints.txt
	@scripts/make-venv.sh "$(PYTHON)"
	$(BIN)/pip install -c constraints.txt -e .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@
