# The front door. CMake does the building, in folders under build/.
VENV ?= .venv
STRICT ?= OFF
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL = $(JOBS)

BIN = $(VENV)/bin
SOURCES = $(shell find include src python tests bench examples tools \
            -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
TIDY = xargs -P $(JOBS) -n 1 clang-tidy --quiet

.PHONY: demo test install-venv kernel compile-commands format lint test-sanitized test-neon \
        test-engines test-blackwell clean

# Needs a C compiler and CMake. GPU kernels take minutes, and are compiled only with nvcc and a GPU.
demo:
	@cmake -B build/demo -DAK_CUDA=$$(nvidia-smi -L >/dev/null 2>&1 && echo ON || echo OFF) | grep attnkit:
	@cmake --build build/demo --target attnkit_demo
	@build/demo/attnkit_demo

test: install-venv
	cmake --build build/test
	cd build/test && ctest --output-on-failure
	$(BIN)/python -m pytest --c-build=build/test

# The real vLLM and generate_batch, on the CPU. Their venv borrows torch and attnkit from the main
# one, and changes nothing in it. The oldest supported transformers has a folder of its own, and so
# have timm and diffusers, whose torchvision would slow the others' imports.
ENGINES = build/engines
ENGINE_TESTS = tests/python/engines
ENGINE_PIP = $(ENGINES)/bin/python -m pip install --quiet --no-deps --no-compile
ENGINE_PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(ENGINES)/bin/python -m pytest
test-engines: install-venv $(ENGINES)/installed
	$(ENGINE_PYTEST) $(ENGINE_TESTS)/test_vllm.py
	$(ENGINE_PYTEST) $(ENGINE_TESTS)/test_smollm2_batch.py
	PYTHONPATH=$(ENGINES)/oldest $(ENGINE_PYTEST) $(ENGINE_TESTS)/test_smollm2_batch.py \
	  tests/python/test_generate_batch.py tests/python/test_transformers.py -k 'batch_1 or _batch.py'
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$(ENGINES)/programs $(ENGINE_PYTEST) \
	  $(ENGINE_TESTS)/test_installed_programs.py $(ENGINE_TESTS)/test_diffusers_vae.py

$(ENGINES)/installed: $(wildcard $(ENGINE_TESTS)/requirements*.txt) | $(BIN)/python
	$(BIN)/python -m venv --clear $(ENGINES)
	$(ENGINE_PIP) -r $(ENGINE_TESTS)/requirements.txt
	$(ENGINE_PIP) -r $(ENGINE_TESTS)/requirements-oldest.txt --target $(ENGINES)/oldest
	$(ENGINE_PIP) -r $(ENGINE_TESTS)/requirements-programs.txt --target $(ENGINES)/programs
	echo "import site; site.addsitedir('$$(cd $(BIN)/../lib/*/site-packages && pwd)')" \
	  > "$$(echo $(ENGINES)/lib/*/site-packages)/main.pth"
	touch $@

$(BIN)/python:
	python3 -m venv $(VENV)

# pip builds in the C tests' folder, so each kernel is compiled once. Without isolation, that
# folder stays valid from one run to the next.
install-venv: $(BIN)/python
	$(BIN)/python -m pip install --quiet scikit-build-core apache-tvm-ffi
	$(BIN)/python -m pip install --no-build-isolation '.[test]' -C build-dir=build/test \
	  -C cmake.define.AK_PROGRAMS=ON -C cmake.define.AK_PORTABLE512=ON \
	  -C cmake.define.AK_STRICT=$(STRICT)

# make kernel K=sm90_forward_bf16_d128 [NVCC_FLAGS=-DBOUNDED_WAITS] [TESTS=bucket_d128]
kernel:
	@$(if $(K),,$(error Name a variant, as in make kernel K=sm90_forward_bf16_d128))
	@tools/try_kernel.py '$(K)' --nvcc-flags='$(NVCC_FLAGS)' $(if $(TESTS),--name='$(TESTS)')

# For clangd.
compile-commands:
	@tools/compile_commands.py

$(BIN)/ruff: | $(BIN)/python
	$(BIN)/python -m pip install --quiet ruff

format: $(BIN)/ruff
	@clang-format -i $(SOURCES)
	$(BIN)/ruff check --quiet --select I --fix .
	$(BIN)/ruff format --quiet .

build/test/compile_commands.json:
	$(MAKE) install-venv

# clang-tidy reads the files that this machine compiles; test-neon adds those for Arm.
lint: build/test/compile_commands.json $(BIN)/ruff
	$(BIN)/python -m pip install --quiet mypy
	@clang-format --dry-run --Werror $(SOURCES)
	sed -n 's/.*"file": "\(.*\)".*/\1/p' $< | $(TIDY) -p build/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy python tools

# The property tests under ASan and UBSan. For a long run, give more PROBLEMS and another SEED.
PROBLEMS ?= 32
SEED ?= 0
test-sanitized:
	cmake -B build/sanitized -DAK_CUDA=OFF -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_C_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	cmake --build build/sanitized --target attnkit_tests
	ASAN_OPTIONS=detect_leaks=0 build/sanitized/attnkit_tests --random $(PROBLEMS) --seed $(SEED) \
	  --name /random_,/fuzz_,/together_,/bad_

# Needs Debian's gcc-aarch64-linux-gnu and qemu-user. Emulation is slow, so only small cases run.
QEMU_TESTS = qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/attnkit_tests --random 2 \
  --exclude wide/,latent/,_prefill_,_head_head,window/hard9 \
  --name bucket_d32_,hard1,hard2_,hard4_,hard7,hard8,hard9,hard23,_mixed,one_query,merge/
test-neon:
	cmake -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DAK_CUDA=OFF -DAK_STRICT=$(STRICT)
	cmake --build build/neon --target attnkit_tests
	ls src/cpu/kernels_neon*.c | $(TIDY) -p build/neon
	$(QEMU_TESTS) --family neon
	$(QEMU_TESTS) --family neon_bf16 --dtype bf16

# Needs a B200. The driver compiles the sm80 kernels from their PTX, and keeps them in its cache.
test-blackwell:
	cmake -B build/blackwell
	cmake --build build/blackwell --target attnkit_tests attnkit_bench
	build/blackwell/attnkit_tests --device gpu --family sm100 --dtype fp16,bf16 --name attention/ --forward-only
	for kernel in sm100 sm80; do build/blackwell/attnkit_bench --device=gpu --kernel=$$kernel \
	  4x4096x32x64 4x4096x16x128 --causal 4x4096x16x128 1x16384x16x128 || exit; done

clean:
	rm -rf build
