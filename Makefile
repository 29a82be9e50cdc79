PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-cuda-sim test-cuda-sim-all test-triton test-hybrid test-images test-bitsandbytes test-page test-cluster test-engines lint

install: .venv/installed

# torch goes in first and alone, so that nothing else gets to choose its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/draftsmith run --recipe quickstart

test: install
	tests/install_programs.sh gcc
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

test-cuda-sim: SELECTION = -m 'not slow'
test-cuda-sim test-cuda-sim-all: install
	tests/install_programs.sh g++
	tests/cuda_sim/run $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(SELECTION) tests/gpu

test-triton: install .venv/apart/triton
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}.venv/apart/triton" $(BIN)/pytest --quiet tests/triton_kernels/test_build.py
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}.venv/apart/triton" TRITON_INTERPRET=1 \
		$(BIN)/pytest --quiet --numprocesses 2 tests/triton_kernels/test_attention.py

test-images: install .venv/apart/torchvision
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}.venv/apart/torchvision" $(BIN)/pytest --quiet --numprocesses 2 tests/images

test-bitsandbytes: install .venv/apart/bitsandbytes
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}.venv/apart/bitsandbytes" $(BIN)/pytest --quiet tests/bitsandbytes_targets

# Draftsmith must work without these, and torch and transformers would import them in every test.
.venv/apart/%: constraints.txt | .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt --target $@ $*

# On this random target, Medusa-2's adapter changes a response that its heads have learnt by heart.
test-hybrid: install
	DRAFTSMITH_TEST_TARGET=qwen3.5 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 \
		-k 'not (overfitted and medusa2)' tests/train/test_family_contract.py

test-page: install
	tests/install_programs.sh chromium
	$(BIN)/pytest --quiet -rs tests/browser

test-cluster: install .venv/deepspeed .venv/llama.cpp
	tests/install_programs.sh slurmctld slurmd slurm-client munge iproute2
	PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin" tests/cluster/isolated $(BIN)/pytest --quiet -rs tests/cluster

.venv/deepspeed: .venv/installed
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed]'
	touch $@

# Without it, the tests that need llama-server are skipped, and say so.
.venv/llama.cpp: | .venv/installed
	command -v llama-server || ! command -v micromamba || \
		micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=*=cpu*'

test-engines: install .venv/llama.cpp .venv/apart/torchvision $(addprefix .venv/engines/,openvino speculators vllm vllm-medusa)
	PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin" PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}.venv/engines/speculators" \
		$(BIN)/pytest --quiet -rs --numprocesses 2 --dist loadfile tests/oracles

# Each apart from the environment, whose pins they contradict, and so that no other test can come to depend on them.
.venv/engines/%: tests/oracles/%.txt | .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ --requirement $<

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
