PYTHON ?= python3
BIN := .venv/bin
# The GPU emulator needs Linux's linker and fibers.
MARKS ?= $(if $(filter Linux,$(shell uname)),,not emulated)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal -m '$(MARKS)'
ORACLE := .tools/llama.cpp
CORE := CMakeLists.txt pyproject.toml $(wildcard $(addprefix src/ggufsmith/kernels/,blocks/* encoders/* cpu/*))

.PHONY: setup demo test test-all test-release test-windows lint docs oracle newest

setup: .venv/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(CORE) | $(BIN)/python
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "ggufsmith needs a C++17 compiler. Install g++ (Debian, Ubuntu: sudo apt install g++ python3-dev;"; \
	  echo "Fedora: sudo dnf install gcc-c++ python3-devel) or, on macOS, run xcode-select --install."; exit 1; }
	$(BIN)/pip install --quiet torch==2.13.0 scikit-build-core nanobind cmake ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
	  --config-settings=build-dir=build --editable '.[test,lint]'
	@touch $@

demo: setup
	$(BIN)/ggufsmith quantize HuggingFaceTB/SmolLM2-135M-Instruct --force

# llama.cpp is the oracle for our files. Without micromamba, the tests that need it are skipped.
oracle:
	@if [ -z "$$LLAMA_CPP_BIN" ] && [ ! -x $(ORACLE)/bin/llama-quantize ] && command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix "$(CURDIR)/$(ORACLE)" --channel conda-forge 'llama.cpp=9222=cpu*' \
	  || echo "llama.cpp could not be installed."; \
	fi

test: setup oracle
	$(PYTEST)

# The newest llama.cpp, which takes about ten minutes to compile.
newest: setup
	$(BIN)/pip install --quiet --upgrade 'llama-cpp-python>=0.3.38'

# ziglang is a compiler for macOS.
test-all: setup oracle newest
	$(BIN)/pip install --quiet ziglang
	$(PYTEST) --all

test-release: setup
	$(BIN)/pytest tests/release/installs.py

# Builds a wheel for Windows and tests it under Wine. It installs Wine and MinGW with apt if they are missing.
test-windows: setup
	$(BIN)/mypy --platform win32
	tests/windows/install
	OMP_NUM_THREADS=1 tests/windows/wine -m pytest --numprocesses=2 --dist=worksteal @tests/windows/selection.txt
	$(BIN)/pytest tests/windows/real_model.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference of options again, from the commands.
docs: setup
	$(BIN)/python tests/docs/options_page.py
