# `make demo` and `make test` set up all that they need in .venv, from Python 3.11 to 3.14.
PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
# Without bytecode, every worker would compile its sources as it starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest bench

demo: .venv/demo.stamp
	$(BIN)/python examples/sentence_similarity.py

test: lint pytest

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/dev.stamp
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/demo.stamp: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable . --group demo
	touch $@

# pip goes first for PyTorch, since it finds a CPU build where the machine is set up with one.
# AIMET comes without its own requirements, which would replace that build. The group has enough.
.venv/dev.stamp: pyproject.toml | $(BIN)/uv
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[cluster,gpu,images,llm,tflite,torch]' --group dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps aimet-onnx==2.42.0
	touch $@
