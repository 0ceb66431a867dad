# Every target but gpu-check makes and uses the environment in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OUT ?= results
BIN := .venv/bin
CSRC := $(shell find csrc -type f)

.PHONY: demo test lint format bench stress sanitize wheel install-check gpu-estimate spill-check gpu-check

# pip compiles no bytecode. Python does, and keeps it, for the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	touch $@

# An editable install builds the kernels, so it is also made again when their source changes.
.venv/demo: .venv/torch pyproject.toml setup.py $(CSRC)
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

.venv/dev: .venv/torch pyproject.toml setup.py $(CSRC)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchcfm
	touch $@ .venv/demo

demo: .venv/demo
	$(BIN)/python -m examples.digits --out '$(OUT)/demo' $(if $(DATA),--data '$(DATA)')

test: lint
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal $(OPTIONS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

CASES ?= core
bench: .venv/dev
	$(BIN)/pytest bench --quiet -k 'preset-$(CASES)' --benchmark-quiet --results '$(OUT)/bench.json'

stress: .venv/dev
	$(BIN)/pytest -m stress

# The sanitised module goes into a copy of the package, and the tests run beside that copy.
sanitize: .venv/dev
	rm -rf build/sanitize/fmkernels build/sanitize/examples build/sanitize/tests
	mkdir -p build/sanitize
	cp -r fmkernels examples tests pyproject.toml build/sanitize
	CXXFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' $(BIN)/python setup.py \
		--quiet build_ext --force --build-temp build/sanitize/objects --build-lib build/sanitize
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		../../$(BIN)/python -m pytest --quiet --capture=sys --thorough -k 'not triton and not reference' \
		tests/kernels tests/runtime/test_plans.py tests/couplings/test_assignment.py \
		tests/training/test_interpolation.py tests/training/test_losses.py \
		tests/manifolds tests/one_step/test_attention.py tests/couplings/test_couplings.py \
		tests/discrete/test_draws.py tests/discrete/test_losses.py \
		tests/sampling/test_requests.py tests/sampling/test_transitions.py \
		tests/test_noise.py tests/test_checks.py tests/test_marginal_field.py

# torch brings its own libgomp, under the same name. A second copy would mean two thread pools.
wheel: .venv/torch
	rm -rf build/wheel dist
	$(BIN)/pip install --quiet auditwheel build patchelf
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --exclude libgomp.so.1 \
		--wheel-dir dist build/wheel/*.whl

install-check: wheel
	PATH="$(abspath $(BIN)):$$PATH" tests/install_check.sh '$(TORCH)' dist/*manylinux*.whl

# Estimates for an H100, from Triton's compiler and launcher over a driver that runs nothing.
gpu-estimate: .venv/dev
	$(BIN)/python -m fmkernels.bench.estimate

# Compiles for sm_90 every kernel that the tests run in Triton's interpreter.
spill-check: .venv/dev
	rm -rf build/kernels
	$(BIN)/pytest --quiet --numprocesses auto --thorough -k triton --log-kernels build/kernels
	$(BIN)/python -m tests.kernels.triton_targets sm_90 build/kernels

# Uses the packages that $(PYTHON) already has.
DEVICE ?= cuda
gpu-check:
	PYTHON='$(PYTHON)' tests/gpu_check.sh '$(DEVICE)' '$(OUT)'
