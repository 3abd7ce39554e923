# The tested Python if it is here, or else any that is new enough.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
DATA ?= data
export CONFIG
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
READY := .venv/.ready
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or newer is needed: set PYTHON")
NEWEST_PYTHON := 3.15
MLSERVER := .venv/mlserver/bin/mlserver
NEWEST := .venv/python-$(NEWEST_PYTHON)
# MLServer and AutoGluon run on no Python that we support.
PEERS_PYTHON := .venv/python-3.12/bin/python
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt
# PyPI's torch for Linux brings gigabytes of CUDA that a Gaussian process on 100 points never uses.
CPU_TORCH := $(if $(PIP_FIND_LINKS),$(addprefix --find-links ,$(PIP_FIND_LINKS)),--torch-backend cpu)
# XGBoost loads these 300 MB only to train on several GPUs.
NCCL := nvidia-nccl-cu12 nvidia-nccl-cu13

.PHONY: promote demo-live demo-year peers test test-slow test-full test-newest test-stack lint bench reproduce up down tools install install-newest install-mlserver constraints

# Recipes stay silent on stdout, which `ARGS=--json` reserves for the result.
promote: $(READY)
ifdef CONFIG
	@$(BIN)/promotion promote --config "$$CONFIG" $(ARGS)
else
	@$(BIN)/python -m promotion_flows.demo promote $(ARGS)
endif

demo-live: $(READY)
	@$(BIN)/python -m promotion_flows.demo_live

demo-year: $(READY)
	@$(BIN)/python -m promotion_flows.demo_year

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m 'slow and not stack and not full' $(ARGS)

# Every test, with all the cases of which the other targets run a sample.
test-full: $(READY) tools $(MLSERVER)
	$(PYTEST) -m '' $(ARGS)

# The tests on the newest supported Python need no torch, so none is installed.
install-newest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(NEWEST)
	printf '%s\n' torch $(NCCL) | $(BIN)/uv pip install --quiet --compile-bytecode --python $(NEWEST)/bin/python \
		-c constraints.txt --excludes - --editable '.[alexp,dask,delta,postgres]' hypothesis pytest pytest-xdist tomli-w

test-newest: install-newest
	$(NEWEST)/bin/python -m pytest -n 2 tests/test_install.py tests/test_config.py tests/data tests/formats \
		tests/registry/test_journal.py tests/rounds/test_own_reward.py $(ARGS)

test-stack: $(READY) tools $(MLSERVER)
	$(PYTEST) -m 'stack and not full' $(ARGS)

up: $(READY) tools
	@$(BIN)/python -m infra.stack up

down: $(READY)
	@$(BIN)/python -m infra.stack down

# An S3 server, and the checkers of the workflow and the compose file.
tools:
	@test -x .tools/bin/weed || command -v weed >/dev/null || micromamba create --quiet --yes \
		--prefix "$(CURDIR)/.tools" --override-channels -c conda-forge seaweedfs actionlint docker-compose >&2

# An inference server and a client of one, for tests and benchmarks. They need other versions of our
# libraries, and its workers do not start under a newer uvloop.
$(MLSERVER): | $(PEERS_PYTHON)
	$(BIN)/uv venv --quiet --allow-existing --python $(PEERS_PYTHON) .venv/mlserver
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/mlserver/bin/python \
		mlserver==1.7.1 mlserver-sklearn==1.7.1 'tritonclient[http]' xgboost 'uvloop<0.22'

$(PEERS_PYTHON): | $(READY)
	micromamba create --quiet --yes --prefix "$(abspath $(@D)/..)" --override-channels -c conda-forge python=3.12

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy flows promotion
	$(BIN)/lint-imports

bench: $(READY) $(MLSERVER)
	DATA="$(DATA)" $(BIN)/python -m benchmarks $(ARGS)

# FLAML and AutoGluon, for the benchmark `lifetime`. They need an older pandas than ours.
peers: $(PEERS_PYTHON)
	$(BIN)/uv venv --quiet --allow-existing --python $(PEERS_PYTHON) .venv/peers
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/peers/bin/python \
		'flaml[automl]' 'autogluon.tabular[lightgbm,xgboost,catboost]' pyarrow

reproduce: $(READY)
	DATA="$(DATA)" $(BIN)/python -m reproduce $(ARGS)

install: $(READY)

install-mlserver: $(MLSERVER)

constraints: $(READY)
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip --exclude uv \
		| sed 's/+cpu$$//' | grep -Ev '^(nvidia-|cuda-|triton=)' > constraints.txt

$(READY): pyproject.toml constraints.txt
	@echo "Installing into .venv" >&2
	@$(PYTHON) -c '$(NEW_ENOUGH)'
	@test -x $(BIN)/uv && $(BIN)/python -c '$(NEW_ENOUGH)' 2>/dev/null \
		|| { $(PYTHON) -m venv --clear .venv && $(BIN)/pip install --quiet uv; } >&2
	@$(INSTALL) $(CPU_TORCH) torch >&2
	@printf '%s\n' $(NCCL) | $(INSTALL) --excludes - --editable '.[alexp,dask,delta,demo,dev,postgres]' >&2
	@touch $@
