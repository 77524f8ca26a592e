# Every target sets up .venv by itself. `make serve MODEL=name ARGS="--port 9000"` passes options on.
PYTHON ?= python3
# With CPU_TORCH=no, pip takes torch from its own index, as it does where there is an NVIDIA GPU.
CPU_TORCH ?= $(if $(shell command -v nvidia-smi),no,yes)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNELS := setup.py $(wildcard model/compute/backends/cpu/csrc/*.cpp model/compute/backends/cpu/csrc/*.h)
REAL_MODELS := HuggingFaceTB/SmolLM3-3B ibm-granite/granite-3.3-2b-instruct \
	ibm-granite/granite-3.1-1b-a400m-instruct

.PHONY: gpu-check gpu-wheels serve test e2e real-models lint constraints

serve: .venv/.installed
	@exec $(BIN)/tercet serve $(MODEL) $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -m "not e2e and not large_models" --numprocesses 2 --dist loadfile $(ARGS)

e2e: .venv/.installed-dev
	$(BIN)/pytest -m e2e --numprocesses 3 --dist loadfile $(ARGS)

# Downloads 14 GB, and needs 16 GB of memory.
real-models: .venv/.installed-dev
	$(BIN)/pytest -m large_models $(ARGS)
	$(BIN)/python -m benchmarks.fidelity $(REAL_MODELS) --quantize int8

# Needs a GPU. After `make gpu-wheels` it needs no network, and runs on a PYTHON that has torch.
# BIN=/path/to/bin uses an environment that has everything.
gpu-check: $(if $(wildcard gpu-wheels)$(filter-out .venv/bin,$(BIN)),,.venv/.installed-dev)
	$(if $(wildcard gpu-wheels),$(PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_wheels $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pin whatever is installed now. Triton must be the version that PyPI's build of this torch requires.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tercet needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# PyPI's torch for Linux brings gigabytes of CUDA. uv knows where PyTorch keeps its CPU build.
.venv/.torch: | $(BIN)/pip
ifeq ($(CPU_TORCH),yes)
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --no-cache --python $(BIN)/python --constraint constraints.txt \
		--torch-backend cpu --no-deps torch || echo "That is out of reach, so pip chooses a torch."
endif
	@touch $@

.venv/.installed: pyproject.toml constraints.txt $(KERNELS) | .venv/.torch
	@echo "Installing into .venv and compiling the kernels; the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt $(KERNELS) | .venv/.torch
	@echo "Installing into .venv and compiling the kernels; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed
