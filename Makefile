PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test test-slow test-gpu test-floors gpu-report soak lint format wheel

# The script chooses its own number of threads. The flag only spares the launcher's warning.
demo: .venv/.installed
	$(BIN)/accelerate launch --quiet --config_file accelerate_configs/cpu.yaml \
		--num_cpu_threads_per_process 1 train_vae.py --val-horizon 10

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder --durations 10 -m slow

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu

test-floors:
	.ci/floors

# With the Python that is active, since a GPU machine has a torch of its own.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report

soak: .venv/.installed-dev
	$(BIN)/python -m tests.soak

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

wheel: .venv/.installed-dev
	$(BIN)/python -m build --wheel --no-isolation

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt | $(BIN)/pip
	$(BIN)/pip install -r requirements.txt
	@touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -r requirements-dev.txt
	@touch $@
