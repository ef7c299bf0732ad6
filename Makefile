PYTHON ?= python3
BIN := .venv/bin

HUB_TORCH := torch==2.14.1 torchvision==0.29.1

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

# Needs Chromium on the PATH, and a network for two more environments and one pretrained model.
integration: .venv/installed-dev .venv-kserve/installed .venv-hub/installed
	KSERVE_PYTHON=$(CURDIR)/.venv-kserve/bin/python $(BIN)/pytest tests/integration \
		--ignore tests/integration/test_hub.py
	.venv-hub/bin/pytest tests/integration/test_hub.py

.venv-kserve/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "kserve==0.21.*" onnxruntime "tritonclient[http]"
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
