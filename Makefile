PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS ?= -n 2 --dist loadfile
EXTRAS := $(patsubst %,requirements/%.txt,analysis demo dev docs onnx)
TEST_TOOLS := build hypothesis pycocoevalcap pytest pytest-xdist tensorboard wandb

# The interpreter $(1) from PATH, unless PYTHON was given.
interpreter = $(if $(filter file,$(origin PYTHON)),$(1),$(PYTHON))
# OpenMMLab asks for the desktop build of OpenCV, which does not load on a headless node.
mend_opencv = $(1)/python -c 'import cv2' 2>/dev/null || { \
	version=$$($(1)/pip show opencv-python | sed -n 's/^Version: //p') && \
	$(1)/pip uninstall -y opencv-python && \
	$(1)/pip install --force-reinstall --no-deps opencv-python-headless==$$version; }

.PHONY: quickstart lint test-fast test test-quickstart test-gpu test-slurm test-oldest test-py312 format \
	test-extended gpu-report wheels docs docs-serve

quickstart: .venv/.runtime
	$(BIN)/vlc-mm quickstart

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-fast: lint
	HF_HUB_OFFLINE=1 $(BIN)/pytest $(PYTEST_FLAGS) -m 'not (slow or extended or slurm or quickstart or gpu)'

test: lint
	$(BIN)/pytest $(PYTEST_FLAGS)

test-extended: .venv/.dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m 'extended and not gpu'

test-quickstart: .venv/.dev
	$(BIN)/pytest -m quickstart tests/cli/test_quickstart.py

test-gpu: .venv/.dev
	VLC_MM_TEST_GPU=1 $(BIN)/pytest -m gpu tests/gpu

# It installs nothing into an environment, so that it also runs on a machine with no network.
gpu-report:
	$(call interpreter,$(or $(wildcard $(BIN)/python),$(PYTHON))) tools/benchmarks/gpu_report.py $(REPORT_FLAGS)

wheels:
	$(PYTHON) tools/benchmarks/gpu_report_parts/wheels.py wheels $(WHEELS_FLAGS)

test-slurm: .venv/.dev
	tests/slurm/cluster.sh $(BIN)/pytest -m slurm tests/slurm

# These have no optional extra, so the tests that need one skip.
test-oldest test-py312: test-%: .venv-%/.ready
	.venv-$*/bin/pytest $(PYTEST_FLAGS)

# The site needs no torch, so it has a small environment of its own. CI builds it in
# tests/test_site.py.
docs: .venv-docs/.ready
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/python -m mkdocs build
	@echo 'The site is in site/. To read and search it, run: make docs-serve'

docs-serve: docs
	.venv-docs/bin/python -m http.server --bind 127.0.0.1 --directory site

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

.venv/.runtime: pyproject.toml requirements/runtime.txt requirements/mmcv.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --prefer-binary -e .
	$(call mend_opencv,$(BIN))
	touch $@

.venv/.dev: .venv/.runtime $(EXTRAS)
	$(BIN)/pip install --prefer-binary $(addprefix -r ,$(EXTRAS))
	touch $@

.venv-docs/.ready: requirements/docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --prefer-binary -r $<
	touch $@

# openmim's own pins suit this stack alone.
.venv-oldest/.ready: pyproject.toml requirements/runtime.txt requirements/mmcv.txt requirements/oldest.txt
	$(call interpreter,python3.10) -m venv $(@D)
	$(@D)/bin/pip install --prefer-binary -c requirements/oldest.txt -e . $(TEST_TOOLS) openmim
	$(call mend_opencv,$(@D)/bin)
	touch $@

.venv-py312/.ready: pyproject.toml requirements/runtime.txt requirements/mmcv.txt
	$(call interpreter,python3.12) -c 'import sys; sys.version_info[:2] == (3, 12) or \
		sys.exit("This is not Python 3.12. Run: make test-py312 PYTHON=/path/to/python3.12")'
	$(call interpreter,python3.12) -m venv $(@D)
	$(@D)/bin/pip install --prefer-binary -e . $(TEST_TOOLS)
	$(call mend_opencv,$(@D)/bin)
	touch $@
