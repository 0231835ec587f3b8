PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-hub lint gpu

demo: .venv/installed
	$(BIN)/python docs/demo.py

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not hub" --numprocesses 2 --dist loadfile

# The tests of real pretrained models, which download 950 MB once.
test-hub: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m hub --numprocesses 2

# Installs nothing and needs no network. TIMM=<checkout> and CIFAR=<folder> add the comparisons that need them.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu.py $(if $(TIMM),--timm $(TIMM)) $(if $(CIFAR),--cifar $(CIFAR))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py plainfit benchmarks/*.py docs/demo.py
	cd minimal && ../$(BIN)/mypy --config-file ../pyproject.toml *.py

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
