PYTHON ?= python3
BIN := .venv/bin

HUB_TORCH := torch==2.14.1 torchvision==0.29.1
# Other people's servers, whose requirements conflict.
PEERS := .venv-kserve/installed .venv-mlserver/installed .venv-mlflow/installed

.PHONY: demo test lint docs integration

demo: .venv/installed-demo
	$(BIN)/certmark demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/python docs/reference.py

# Needs Chromium on the PATH, and a network for four more environments and one pretrained model.
integration: .venv/installed-dev $(PEERS) .venv-hub/installed
	$(BIN)/pytest tests/integration --ignore tests/integration/test_hub.py
	.venv-hub/bin/pytest tests/integration/test_hub.py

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
	$(@D)/bin/pip install --quiet $(HUB_TORCH) hypothesis pytest --editable ".[hf,timm]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
