# Each target sets up a virtual environment of its own, with only the packages that it needs.

PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
MODELS ?= bench/models
BENCHMARKS = models batches primitives kernels shapes decoding startup overhead memory scaling growth sparse training \
	transforms user_ops language quantized
TORCH_TESTS = .venv-torchtest/bin/python -m pytest
PARALLEL = --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: demo test test-oldest test-newest test-no-avx conformance torch torch-full torch-ops fuzz lint \
	bench bench-gpu gradients published libraries bench-libraries aarch64 clean

demo: .venv-demo/ready
	.venv-demo/bin/jitnet demo

# Tests start many interpreters, and where Python may not write bytecode each would compile it anew.
test: .venv-test/ready
	.venv-test/bin/python -m compileall -q jitnet
	.venv-test/bin/python -m pytest $(PARALLEL)

# The suite on the oldest Python and packages that setup.cfg allows, and on the newest.
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python -m compileall -q jitnet
	.venv-$*/bin/python -m pytest $(PARALLEL) $(OPTIONS)

# Some kernel tests on an emulated x86 without AVX, FMA or F16C. It needs qemu-user-static.
# OpenBLAS would go by the emulator's vendor name, and pick instructions that it lacks.
test-no-avx: .venv-test/ready
	OPENBLAS_CORETYPE=Nehalem qemu-x86_64-static -cpu Westmere .venv-test/bin/python -m pytest \
		$(or $(OPTIONS),$(addprefix tests/backends/cpu/,test_transpose.py test_vector_loads.py))

# For instance: make conformance OPTIONS="--device cuda -k pool"
conformance: .venv-test/ready
	.venv-test/bin/python -m tests.conformance $(OPTIONS)
	$(if $(OPTIONS),,.venv-test/bin/python -m tests.conformance.operators --check)

torch: .venv-torchtest/ready
	$(TORCH_TESTS) $(PARALLEL) tests/test_torch.py $(addprefix tests/torch_backend/,test_backend.py installed.py) \
		tests/test_documentation.py::test_a_page_runs_with_torch

torch-full: torch
	$(TORCH_TESTS) $(PARALLEL) $(addprefix tests/torch_backend/,models.py distributed.py)

# In one process, since the last test checks that every converter was reached.
torch-ops: .venv-torchtest/ready
	$(TORCH_TESTS) tests/torch_backend/op_db.py $(OPTIONS)

# For instance: make fuzz OPTIONS="--device cuda --count 1000"
fuzz: .venv-test/ready
	.venv-test/bin/python -m tests.fuzzing $(OPTIONS)

# An emulated AArch64 Python, on Debian. ARM_CPU is cortex-a72, neoverse-n1 or neoverse-n2. For
# instance: make aarch64 ARM_CPU=neoverse-n1 OPTIONS="pytest tests/backends/cpu/test_gemm.py"
# Kernels are cross-compiled, unless NATIVE_PYTHON is set to nothing.
NATIVE_PYTHON ?= $(CURDIR)/.venv-test/bin/python
aarch64: .venv-aarch64/ready .venv-test/ready
	NATIVE_PYTHON="$(NATIVE_PYTHON)" .venv-aarch64/python -m $(or $(OPTIONS),tests.fuzzing --kind quantized --count 50)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check
	.venv-lint/bin/ruff format --check
	.venv-lint/bin/mypy

# One benchmark that fails does not keep the others from running.
bench: .venv-bench/ready
	@status=0; for name in $(BENCHMARKS); do \
		.venv-bench/bin/python -m bench.$$name --models "$(MODELS)" || status=1; \
	done; exit $$status

# PyTorch must be one that was built for CUDA.
bench-gpu: .venv-bench/ready
	.venv-bench/bin/python -m pip install --quiet --editable ".[cuda13]"
	@status=0; for name in kernels attention sparse user_ops models decoding training startup; do \
		.venv-bench/bin/python -m bench.gpu.$$name --models "$(MODELS)" || status=1; \
	done; exit $$status

gradients: .venv-bench/ready
	.venv-bench/bin/python -m bench.gradients --models "$(MODELS)"

published: .venv-bench/ready
	.venv-bench/bin/python -m bench.published --models "$(MODELS)"

# For instance: make libraries OPTIONS="magika silero-vad"
libraries: .venv-libraries/ready
	.venv-libraries/bin/python -m bench.libraries --models "$(MODELS)" $(OPTIONS)

bench-libraries: .venv-libraries/ready
	.venv-libraries/bin/python -m bench.libraries.vad --models "$(MODELS)"
	.venv-libraries/bin/python -m bench.libraries.ocr --models "$(MODELS)"

clean:
	rm -rf .venv-* build dist jitnet.egg-info

.venv-aarch64/ready: setup.cfg tests/aarch64/setup.sh tests/aarch64/python
	tests/aarch64/setup.sh $(@D) $(PYTHON)
	touch $@

.venv-oldest/ready: setup.cfg pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/python -m uv pip install --quiet --resolution lowest-direct --editable ".[test]"
	touch $@

.venv-newest/ready: setup.cfg pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[test]"
	touch $@

.venv-%/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".$(if $(filter-out demo,$*),[$*])"
	touch $@
