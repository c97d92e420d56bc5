PYTHON ?= python3
UV_VERSION = 0.14.0
BIN = .venv/bin

.PHONY: install demo weights test test-slow test-gpu lint dist bench bench-gpu bench-scale bench-commands

install: .venv/installed

# uv lives in the environment that it fills, so nothing is installed outside this folder.
.venv/installed: pyproject.toml uv.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Labelmill needs Python 3.11 or newer: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==$(UV_VERSION)
	$(BIN)/uv sync --quiet --locked --inexact --python $(BIN)/python
	touch $@

# What a cluster's nodes install: the wheel, and the locked versions of all that it needs.
dist: install
	rm -rf build dist
	$(BIN)/uv build --quiet --wheel
	$(BIN)/uv export --quiet --locked --no-dev --no-emit-project --output-file dist/requirements.txt

# PEER is your checkout of github.com/LiheYoung/UniMatch-V2.
VERSUS = $(BIN)/python benchmarks/versus_peer.py --peer $(or $(PEER),$(error give PEER=DIR))

bench: install weights
	$(VERSUS)
	$(VERSUS) --pictures mixed --classes 150 --crop 224 --steps 2 --repeats 2 train label
	$(VERSUS) --encoder dinov2-base --crop 224 --images 2 --repeats 2 train label
	$(VERSUS) --pictures cityscapes --classes 19 --crop 798 load
	$(VERSUS) --pictures cityscapes --classes 19 --crop 798 --repeats 2 --skip shipped train

bench-gpu: test-gpu
	$(VERSUS) --compile --batch 4 --steps 30 --images 500 train label
	$(VERSUS) --compile --batch 4 --steps 30 --images 500 --encoder dinov2-base train label

bench-scale: install
	$(BIN)/python benchmarks/packing.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/million.py
	$(BIN)/python benchmarks/hundred_million.py

bench-commands: install weights
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/commands.py --real --side 240 --images 64 --steps 12 --skip scale
	$(BIN)/python benchmarks/commands.py --images 6400 --s3 --skip scale
	$(BIN)/python benchmarks/commands.py --images 6400 64000 --side 36 --cli --skip scale
	$(BIN)/python benchmarks/commands.py --images 640 --s3 --cli --methods

demo: install
	$(BIN)/labelmill demo

weights: install
	$(BIN)/python -c "from labelmill.models.catalog import fetch_pretrained as f; f('dinov2-small'); f('resnet18.a1_in1k')"

test: install
	$(BIN)/pytest -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports
