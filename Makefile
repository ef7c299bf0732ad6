PYTHON ?= python3
BIN := .venv/bin

HUB_TORCH := torch==2.14.1 torchvision==0.29.1
HUB_TESTS := $(addprefix tests/integration/,test_hub.py test_diffusers.py test_tutorials.py)
# Other people's servers, whose requirements conflict.
PEERS := .venv-kserve/installed .venv-mlserver/installed .venv-mlflow/installed

GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_TESTS := tests/gpu tests/test_devices.py tests/smoothing/test_counters.py \
	tests/test_process_group.py::test_ranks_train_on_cuda_with_one_card_or_more
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick gpu lint docs integration

demo: .venv/installed-demo
	$(BIN)/certmark demo

test: .venv/installed-dev
	$(PYTEST)

quick: .venv/installed-dev
	$(PYTEST) @tests/quick.txt

# Installs nothing, so it needs no network. GPU_PYTHON must have CUDA's PyTorch and the `dev` extra.
gpu: export PYTHONPATH := $(CURDIR)/src
gpu:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit( \
		f'make gpu needs a GPU, and PyTorch {torch.__version__} in {sys.executable} sees none')"
	$(GPU_PYTHON) -m pytest $(GPU_TESTS); tests=$$?; $(GPU_PYTHON) benchmarks/gpu.py && exit $$tests

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/python docs/reference.py

# Needs Chromium on the PATH, and a network for four more environments and pretrained models.
integration: .venv/installed-dev $(PEERS) .venv-hub/installed
	$(BIN)/pytest tests/integration $(addprefix --ignore=,$(HUB_TESTS))
	.venv-hub/bin/pytest $(HUB_TESTS)

.venv-kserve/installed: PACKAGES := "kserve==0.21.*" onnxruntime pillow "tritonclient[http]"
.venv-mlserver/installed: PACKAGES := "mlserver==1.7.*" pillow
.venv-mlflow/installed: PACKAGES := "mlflow-skinny==3.*" numpy pandas pillow
$(PEERS): Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(PACKAGES)
	touch $@

# timm needs torchvision, which does not load beside the PyTorch of constraints.txt.
.venv-hub/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(HUB_TORCH) hypothesis pytest --editable ".[diffusers,hf,timm]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
