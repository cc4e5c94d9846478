PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
GPU_PYTHON_VERSION ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
WHEELS := build/wheels-$(GPU_PYTHON_VERSION)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-system test-versions test-oldest test-newest test-invisible test-cuda gpu-check gpu-wheels test-all lint bench scorecard scorecard-cuda soak animation

demo: .venv/installed
	$(BIN)/gpuwatch demo

test: lint
	$(BIN)/pytest --numprocesses 4

test-system: lint
	$(BIN)/pytest --numprocesses 3 --system --ignore tests/frameworks

# It needs micromamba.
test-versions: test-oldest test-newest

test-oldest test-newest:
	tests/other_versions.sh $(@:test-%=%)

# PyPI's CUDA build of torch, about 5 GB, on the stand-in in tests/cuda_standin. It needs no GPU.
# The tests time a modelled device against the host, so they run one at a time. The stand-in is
# built first, so that a missing compiler is an error and not a row of skips.
test-cuda: .venv-cuda/installed
	$(CUDA_BIN)/python tests/support/standins.py -- true
	$(CUDA_BIN)/pytest tests/gpu tests/profiling/test_tracer.py tests/frameworks/test_numerics.py

# The same tests on a real GPU, with the torch that $(PYTHON) has. Nothing is installed: the wheels
# are unpacked into build/. For a machine with no network, run gpu-wheels elsewhere and carry them.
gpu-check: | $(WHEELS)
	rm -rf build/gpu-check
	for wheel in $(WHEELS)/*.whl; do $(PYTHON) -m zipfile -e $$wheel build/gpu-check || exit; done
	PYTHONPATH=$(CURDIR)/build/gpu-check:$(CURDIR)/instrument:$(CURDIR)/tui:$(CURDIR)/tests \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 timeout --kill-after 10 465 $(PYTHON) -m pytest \
		-p pytest_timeout --timeout 90 \
		--real-gpu --result gpu-check.json --ignore tests/gpu/test_standin.py tests/gpu

gpu-wheels: | $(WHEELS)

build/wheels-%:
	$(PYTHON) -m venv build/pip
	build/pip/bin/python -m pip install --quiet "pip>=25.1"
	build/pip/bin/python -m pip download --quiet --constraint constraints.txt --group gpu-check \
		--only-binary :all: --python-version $* --dest $@.part
	mv $@.part $@

test-all: lint .venv/frameworks .venv-no-torch/installed
	$(BIN)/pytest --numprocesses 3 --system

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Each says whether it met its targets, and one that did not stops none of the others.
bench: .venv/installed
	$(INSTALL) --group bench
	$(INSTALL) --no-deps nvitop  # it asks for an older nvidia-ml-py, and works with ours
	-$(BIN)/python benchmarks/overhead.py
	-$(BIN)/python benchmarks/background.py
	-$(BIN)/python benchmarks/footprint.py
	-$(BIN)/python benchmarks/workers.py
	-$(BIN)/python benchmarks/viewer.py
	-$(BIN)/python benchmarks/ranks.py
	-$(BIN)/python benchmarks/history.py
	-$(BIN)/python benchmarks/remote_history.py
	-$(BIN)/python benchmarks/outside.py
	-$(BIN)/python benchmarks/metrics.py
	$(if $(TRACE),$(BIN)/python benchmarks/traces.py $(TRACE))

# torch's own tests, with and without gpuwatch. TORCH_TESTS is the `test` folder of its source.
test-invisible: .venv/installed
	$(INSTALL) expecttest
	$(BIN)/python benchmarks/invisibility.py $(TORCH_TESTS)

# The README's picture. It needs the DejaVu Sans Mono font, and a quiet machine.
animation: .venv/installed
	$(BIN)/python docs/pictures/animation.py

soak: .venv/installed
	$(BIN)/python benchmarks/soak.py

scorecard: .venv/installed
	$(BIN)/python benchmarks/scorecard.py
	$(BIN)/python benchmarks/reports/score.py

# On the CUDA stand-in.
scorecard-cuda: .venv-cuda/installed
	$(CUDA_BIN)/python benchmarks/scorecard.py --cuda
	$(CUDA_BIN)/python benchmarks/exposure.py
	$(CUDA_BIN)/python benchmarks/module_times.py

# pip 25.1 is the first to install dependency groups.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(INSTALL) --editable ".[attach,demo,parquet,wandb]" --group dev
	touch $@

.venv/frameworks: .venv/installed
	$(INSTALL) --group frameworks
	touch $@

.venv-no-torch/installed: .venv/installed
	$(PYTHON) -m venv .venv-no-torch
	$(BIN)/python -m pip --python .venv-no-torch install --quiet --constraint constraints.txt \
		--editable . --group no-torch
	touch $@

.venv-cuda/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/python -m pip install --quiet "pip>=25.1"
	grep -v '^torch==' constraints.txt >.venv-cuda/constraints.txt
	$(CUDA_BIN)/python -m pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt \
		--editable . --group cuda
	touch $@
