PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_WHEELS ?= av llguidance msgspec python-multipart starlette uvicorn

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
PRINT_EXTRA := import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"][sys.argv[1]], sep="\n")
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f)
PROGRAMS := $(addprefix .venv/,aarch64-linux-gnu-g++ ccache chromium espeak-ng qemu-aarch64 systemd-analyze)
# In place of the caller's CXXFLAGS and the compiler's default CPU. Only the rungs, chosen at run time, ask for more.
DIST_CXXFLAGS := -march=$(if $(filter x86_64,$(shell uname -m)),x86-64,armv8-a) -include '$(CURDIR)/csrc/old_symbols.h'

# Tests start hundreds of processes, and the extras are compiled to bytecode only as they are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-full test-gpu rehearse-gpu gpu-wheels pack dist lint docs clean

serve: .venv/built
	exec $(BIN)/firstlight serve "$(MODEL)" --host 127.0.0.1 --port $(PORT) $(ARGS)

test test-full lint dist: export FIRSTLIGHT_REQUIRE_KERNELS = 1

test: lint
	$(PYTEST)

test-full: lint .venv/full .venv/old-tools $(PROGRAMS)
	$(PYTEST) -m "full or not full"

# With that machine's own Python, torch and Triton. It installs nothing there, and uses no network.
test-gpu:
	$(PYTHON) tests/gpu/run.py $(ARGS)

rehearse-gpu: .venv/built .venv/dev .venv/old-tools
	$(BIN)/python tests/gpu/run.py --rehearse $(ARGS)

# What to bring along for `test-gpu`: the dependencies that an image with PyTorch and transformers tends to lack.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --constraint constraints.txt --dest .wheels --no-deps --only-binary :all: \
		--python-version $(GPU_PYTHON) $(patsubst %,--platform manylinux%_$(GPU_ARCH),2014 _2_28 _2_31) $(GPU_WHEELS)

pack: .venv/built .venv/triton
	$(BIN)/python -m firstlight.kernels.cuda.make_pack $(ARGS)

# The wheel is built from the sdist, and auditwheel tags it with the oldest glibc that it loads on.
dist: .venv/dist-tools
	rm -rf dist build/dist
	CXXFLAGS="$(DIST_CXXFLAGS)" $(BIN)/python -m build --outdir build/dist
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist

lint: .venv/built .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/built
	$(BIN)/python -m firstlight.cli.help docs/options.md
	$(BIN)/python -m firstlight.diagnose.troubleshooting docs/troubleshooting.md

clean:
	rm -rf .venv .wheels build dist src/firstlight/kernels/cuda/packs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[media]"
	touch $@

# By their requirements: to install ".[dev]" would compile the kernels again.
.venv/dev .venv/full .venv/triton: pyproject.toml constraints.txt | .venv/built
	$(BIN)/python -c '$(PRINT_EXTRA)' $(@F) < pyproject.toml > $@.txt
	$(INSTALL) --no-compile --requirement $@.txt
	touch $@

.venv/dist-tools: constraints.txt | $(BIN)/python
	$(INSTALL) auditwheel build patchelf
	touch $@

.venv/old-tools: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $@.part triton==3.6.0 nvidia-cuda-nvcc-cu12==12.8.93
	mv $@.part $@

.venv/qemu-aarch64: PACKAGE = qemu-user
.venv/systemd-analyze: PACKAGE = systemd
.venv/aarch64-linux-gnu-g++: PACKAGE = g++-aarch64-linux-gnu
$(PROGRAMS): | $(BIN)/python
	command -v $(@F) || { as=$$([ $$(id -u) = 0 ] || echo sudo); $$as apt-get update && $$as apt-get install -y $(or $(PACKAGE),$(@F)); }
	touch $@
