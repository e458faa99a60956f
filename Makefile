# Each target installs what it needs into .venv first. Options go on the command line:
#   PYTHON=python3   use this interpreter as it is, and install nothing (for offline machines)
#   REQUIRE_GPU=1    fail if there is no GPU, rather than skip tests or use the simulator
#   CUDA=cu12        choose NVRTC's version; by default it suits the installed driver
#   SECONDS=600      how long `make stress` runs
#   ARGS='-k holds'  more arguments for the target's command

VENV = .venv
FLOOR = $(VENV)/floor
PYTHON = $(VENV)/bin/python
REQUIRE_GPU =
SECONDS = 60
ARGS =

# Drivers from 580 on run CUDA 13.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]*')
CUDA := $(shell [ "$(or $(DRIVER),580)" -lt 580 ] && echo cu12 || echo cu13)

# $(call with,EXTRA) is what a target needs first.
with = $(if $(filter command line,$(origin PYTHON)),,$(VENV)/.has-$(CUDA)-$(1))
gpu_required = $(filter-out 0,$(REQUIRE_GPU))
check_gpu = $(if $(gpu_required),$(PYTHON) -c 'import cudrv; cudrv.state.State(0)' && $(refuse_simulator))
refuse_simulator = case "$$CUDRV_DEVICE" in sim*) echo "REQUIRE_GPU: unset CUDRV_DEVICE" >&2; exit 1;; esac

.PHONY: help demo test floor stress mutants bench lint

help:
	@echo "Targets: demo, test, floor, stress, mutants, bench, lint."
	@sed -n '/^$$/q; s/^# //p' Makefile

demo: $(call with,demo)
	@$(check_gpu)
	$(PYTHON) -m cudrv demo $(ARGS)

test: $(call with,test)
	$(PYTHON) -m pytest -n auto $(if $(gpu_required),--require-gpu) $(ARGS)

# The oldest compiler and libraries that setup.cfg allows, in an environment of their own. No GPU is used.
OLDEST = nvidia-cuda-nvrtc-cu12==12.4.* nvidia-cuda-runtime-cu12==12.4.* nvidia-cuda-nvcc-cu12==12.4.* \
	nvidia-cuda-cccl-cu12==12.8.* nvidia-curand-cu12==10.3.5.* cuda-bindings==12.9.1 cuda-pathfinder==1.4.0 \
	charset-normalizer==3.4.0 pyelftools==0.31
FLOOR_TESTS = $(patsubst %,tests/compile/test_%.py,embedding signatures standard_headers toolkit users_text) \
	tests/runtime/test_structs.py tests/runtime/test_views.py
floor:
	python3 -m venv $(FLOOR)
	$(FLOOR)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable '.[cu12]' \
		ml_dtypes pytest pytest-timeout pytest-xdist $(foreach pin,$(OLDEST),'$(pin)')
	CUDRV_DEVICE=sim $(FLOOR)/bin/python -m pytest -n auto -k 'not nvcc' $(or $(ARGS),$(FLOOR_TESTS))

stress: $(call with,test)
	@$(check_gpu)
	$(PYTHON) -m stress --seconds $(SECONDS) $(ARGS)

mutants: $(call with,test)
	$(PYTHON) -m stress.mutants $(ARGS)

# CuPy is the main peer. Any other that is installed joins in.
bench: $(call with,bench) $(if $(DRIVER),$(call with,cupy-$(CUDA)))
	@$(check_gpu)
	$(PYTHON) -m benchmarks $(ARGS)

# import-linter has no `python -m` form.
lint: $(call with,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

# pip is the last thing that venv makes, so a failed attempt is repeated.
$(VENV)/bin/pip:
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cudrv needs python3 to be 3.11 or later.")'
	python3 -m venv $(VENV)

$(VENV)/.has-$(CUDA)-%: setup.cfg pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --quiet --no-compile --disable-pip-version-check --editable '.[$(CUDA),$*]'
	@rm -f $(VENV)/.has-$(if $(filter cu12,$(CUDA)),cu13,cu12)-*
	@touch $@
