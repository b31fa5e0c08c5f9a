PYTHON ?= python3
CORPUS ?= examples/sentences.txt
FAULTS ?= 100
SEED ?= 0
export CORPUS
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint wheel bench gpu-check chaos case-study

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) .ci/check-platform.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Status 3 means that some sentences failed; the others are still worth a look.
demo: $(READY)
	@run=$$($(BIN)/attnflow run "$$CORPUS") || test $$? = 3 && \
	$(BIN)/attnflow sql "SELECT head, count(*) AS sentences, avg(max_flow / n_tokens) AS flow_per_token \
	  FROM head_flows WHERE run = '$$run' GROUP BY head ORDER BY head"

test: $(READY)
	$(BIN)/python tests/support/programs.py redis-server pg_ctl pgbouncer chromium
	$(BIN)/python -c 'from attnflow.flow.warmup import warm_up; warm_up()'
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(READY)
	bash .ci/try-wheel

bench: $(READY)
	$(BIN)/python tests/support/programs.py redis-server pg_ctl
	$(BIN)/python -m benchmarks "$$CORPUS" $(ONLY)

gpu-check: $(READY)
	$(BIN)/python -m attnflow.gpu_check

chaos: $(READY)
	$(BIN)/python tests/support/programs.py redis-server pg_ctl
	$(BIN)/python tests/chaos.py --faults $(FAULTS) --seed $(SEED)

case-study: $(READY)
	$(BIN)/python examples/case_study.py "$$CORPUS" case-study
