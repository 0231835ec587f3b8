PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/python demo.py

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Installs nothing and needs no network. TIMM=<checkout> and CIFAR=<folder> add the comparisons that need them.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu.py $(if $(TIMM),--timm $(TIMM)) $(if $(CIFAR),--cifar $(CIFAR))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(filter-out __init__.py,$(wildcard *.py)) extras/*.py benchmarks/*.py
	$(BIN)/mypy __init__.py
	cd minimal && ../$(BIN)/mypy --config-file ../pyproject.toml *.py

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
