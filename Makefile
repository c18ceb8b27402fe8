# Each target sets up what it needs in .venv.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: run test test-full test-exhaustive lint bench bench-accelerator bench-continuous bench-proximal bench-control bench-stability

run: .venv/has-core
	$(BIN)/jaxfilter run configs/nile.toml
	$(BIN)/jaxfilter run configs/stochastic_volatility.toml

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8

# The heavy checks, and part of the contract again, with every shape annotation enforced.
test-full: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'heavy and not exhaustive' -k 'not by_hand'
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m '' tests/test_contract*.py \
		-k 'by_hand or agrees or can_be_called' --jaxtyping-packages=jaxfilter,beartype.beartype

test-exhaustive: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m exhaustive

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

bench: .venv/has-core
	$(BIN)/python -m benchmarks $(ROWS)

# Install JAX's plugin for the accelerator into .venv first.
bench-accelerator: .venv/has-core
	$(BIN)/python -m pip install --quiet dynamax cuthbert 'numba>=0.64'
	$(BIN)/python -m benchmarks.accelerator $(ROWS)

bench-continuous: .venv/has-core
	$(BIN)/python -m benchmarks.continuous $(ROWS)

bench-proximal: .venv/has-core
	$(BIN)/python -m pip install --quiet ott-jax
	$(BIN)/python -m benchmarks.proximal $(ROWS)

bench-control: .venv/has-core
	$(BIN)/python -m benchmarks.control $(ROWS)

bench-stability: .venv/has-test
	$(BIN)/python -m benchmarks.stability $(ROWS)

.venv/has-core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-%: .venv/has-core
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
