PYTHON ?= python3
CORPUS ?= examples/sentences.txt
FAULTS ?= 100
SEED ?= 0
export CORPUS
# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install programs kernels bytecode demo quick test lint compose wheel bench gpu-check chaos case-study reference

install: $(READY)

# The pip that comes with Python 3.11 takes twice as long as a recent one.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) .ci/check-platform.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=26'
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Status 3 means that some sentences failed; the others are still worth a look.
demo: $(READY)
	@run=$$($(BIN)/attnflow run "$$CORPUS") || test $$? = 3 && \
	$(BIN)/attnflow sql "SELECT head AS chain_of_heads, count(*) AS sentences, avg(max_flow / n_tokens) AS flow_per_token \
	  FROM head_flows WHERE run = '$$run' GROUP BY head ORDER BY head"

programs:
	$(PYTHON) tests/support/programs.py redis-server pg_ctl pgbouncer chromium

kernels: $(READY)
	$(BIN)/python -c 'from attnflow.flow import solve, warmup; warmup.warm_up(); warmup.warm_up_scores(); solve.max_flow_value([[[1.0]]])'

# Import what the tests import, or each of pytest's processes would compile it at the same time.
# `make test` reports any error.
bytecode: $(READY)
	$(BIN)/pytest --collect-only -qq >/dev/null || true

quick: lint kernels
	$(BIN)/pytest --numprocesses 2 --quick

test: programs kernels
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --durations 25

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

compose: $(READY) programs
	bash .ci/check-compose

wheel: kernels
	bash .ci/try-wheel

bench: $(READY)
	$(BIN)/python tests/support/programs.py redis-server pg_ctl
	$(BIN)/python -m benchmarks "$$CORPUS" $(ONLY)

gpu-check: $(READY)
	$(BIN)/python -m attnflow.gpu_check

chaos: $(READY)
	$(BIN)/python tests/support/programs.py redis-server pg_ctl
	$(BIN)/python tests/chaos.py --faults $(FAULTS) --seed $(SEED) $(if $(FILES),--files)

reference: $(READY)
	$(BIN)/python docs/write_reference.py

case-study: $(READY)
	$(BIN)/python examples/case_study.py "$$CORPUS" case-study
