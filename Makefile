PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
CHECK_PYTHON := $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'

.PHONY: serve test test-all lint check-trtllm

serve: .venv/serve.stamp
	$(BIN)/loraplex serve $(MODEL) --adapters examples/adapters $(FLAGS)

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile $(FLAGS)

# Also needs chromium, haproxy, prometheus, promtool and ip on the PATH, and, for Ray's own network
# namespace, root or user namespaces. TRL comes without its dependencies, since the tests' own
# requirements cover what they use of it.
test-all: test
	$(INSTALL) --editable '.[dev,ray]' --requirement tests/clients/requirements.txt
	$(INSTALL) --requirement tests/adapters/stores/requirements.txt
	$(INSTALL) --no-deps trl==1.20.0
	$(BIN)/pytest -m external $(FLAGS)
	$(BIN)/python -m tests.lowest

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This runs in PYTHON, which must be the one that has TensorRT-LLM, and installs nothing there.
# STANDIN=1.2.1 runs against the tests' stand-in instead, in .venv. A MODEL that is given is for bench.
CHECK := -m tests.engines.trtllm.check $(if $(filter file,$(origin MODEL)),,--model '$(MODEL)')
ifdef STANDIN
check-trtllm: .venv/dev.stamp
	@$(BIN)/python $(CHECK) --standin $(STANDIN) $(FLAGS)
else
check-trtllm:
	@$(CHECK_PYTHON)
	@$(PYTHON) $(CHECK) $(FLAGS)
endif

$(BIN)/pip:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv

.venv/serve.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/serve.stamp
