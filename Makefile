PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
BIN := $(VENV)/bin
KERNELS := $(wildcard nni_compress/kernels/*.h nni_compress/kernels/*/*.[ch])

.PHONY: demo test test-slow test-llama-cpp test-vllm docs lint format constraints clean

# Prune and quantise a small network on the 8x8 digits.
demo: $(VENV)/.demo
	$(BIN)/nni-compress demo

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m slow

# It needs llama.cpp's programs on the PATH, and downloads a small model and a few tokenizers.
test-llama-cpp: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m llama_cpp -n auto --maxprocesses 4 tests/gguf_files

# vLLM pins its own torch, so it gets an environment of its own. It needs no GPU.
test-vllm: $(VLLM_VENV)/.installed
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -q -m vllm tests/served/test_in_vllm.py

$(VLLM_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -q vllm==0.36.0 pytest hypothesis -e ".[compressed]"
	touch $@

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --quiet

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# Pin what is installed now. Torch picks its own GPU libraries, which differ between platforms.
constraints:
	{ echo "# Versions for development and CI. Written by: make constraints"; \
	  $(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton)'; } > constraints.txt

clean:
	rm -rf $(VENV) $(VLLM_VENV) build dist site *.egg-info .hypothesis .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra of that name.
$(VENV)/.%: pyproject.toml constraints.txt setup.py $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
