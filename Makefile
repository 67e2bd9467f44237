PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-slurm format

quickstart: .venv/.runtime
	$(BIN)/vlc-mm quickstart

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

test-slurm: .venv/.dev
	tests/slurm/cluster.sh $(BIN)/pytest -m slurm tests/slurm

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# OpenMMLab asks for the desktop build of OpenCV, which does not load on a headless node.
.venv/.runtime: pyproject.toml requirements/runtime.txt requirements/mmcv.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --prefer-binary -e .
	$(BIN)/python -c 'import cv2' 2>/dev/null || { $(BIN)/pip uninstall -y opencv-python && \
		$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless; }
	touch $@

.venv/.dev: .venv/.runtime requirements/dev.txt
	$(BIN)/pip install --prefer-binary -r requirements/dev.txt
	touch $@
