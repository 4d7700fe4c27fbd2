# Each target sets up what it needs, in .venv/ and .tools/bin/.
PYTHON ?= python3
# Of the machine that `make gpu-check` will run on.
GPU_PYTHON ?= 3.11 3.12 3.13
GPU_ARCH ?= $(shell uname -m)
CHART := charts/llama-pretrain
PIP := .venv/bin/pip install --quiet --constraint constraints.txt
PYTEST := .venv/bin/pytest --numprocesses 2 --dist loadfile
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
.DEFAULT_GOAL := help
.PHONY: help setup setup-tests demo deploy test test-all test-quick e2e gpu-check-files gpu-check lint format generate fit bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

.venv/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/.torch: .venv/.base
	$(PIP) --editable '.[torch]'
	@touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[torch,dev]'
	@touch .venv/.torch $@

.tools/.complete: tools/install_tools.py | .venv/.base
	.venv/bin/python tools/install_tools.py helm helm3 kube-apiserver etcd shellcheck
	@touch $@

# The training libraries of the images that we support. Tests read their source. And those that pods fetch.
WHEELS := megatron-bridge==0.5.1 megatron-core==0.18.2 nemo_toolkit==2.5.3
LM_EVAL := lm_eval==0.4.13 sacrebleu==2.6.0 portalocker==4.5.0 tabulate==0.10.0 colorama==0.4.6
.tools/wheels/.complete: Makefile | .venv/.base
	.venv/bin/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --dest $(@D) $(WHEELS)
	.venv/bin/pip download --quiet --no-deps --only-binary :all: --dest $(@D)/fast tokenizers==1.0.1
	.venv/bin/pip download --quiet --no-deps --only-binary :all: --dest $(@D)/lm-eval $(LM_EVAL)
	@touch $@

# The real Megatron-Bridge in two releases, which tests put on PYTHONPATH, and the model that they train with it.
.tools/bridge/.complete .tools/newer-bridge/.complete: .tools/%/.complete: launcher/pilothouse/local/%-requirements.txt | .venv/.base
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --ignore-requires-python --target $(@D) --requirement $<
	@touch $@

# The reference for DPO.
.tools/trl/.complete: Makefile | .venv/.base
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --target $(@D) trl==1.21.0
	@touch $@

# W&B's client in the version that Bridge 0.5.1 locks, and what it needs beyond our own packages.
.tools/wandb/.complete: Makefile | .venv/.base
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --target $(@D) wandb==0.28.1 sentry-sdk==3.1.0
	@touch $@

# Through it the newer release saves in the background. Tests use only its Python files, so any wheel will do.
.tools/nvrx/.complete: Makefile | .venv/.base
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_39_x86_64 --target $(@D) nvidia-resiliency-ext==0.7.1
	@touch $@

# File by file, since a mirror of the hub may not list a repository.
.tools/smollm2/.complete: | .venv/.dev
	.venv/bin/python -c 'import sys, huggingface_hub as hub; \
		[hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir="$(@D)") for name in sys.argv[1:]]' \
		config.json tokenizer.json tokenizer_config.json model.safetensors
	@touch $@

# NeMo 2 needs older libraries than ours, so it has its own environment. Only torch brings its dependencies, which vary by build.
.tools/nemo/.complete: tests/finetune/nemo_requirements.txt | .venv/.base
	.venv/bin/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --constraint $< torch
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	@touch $@

setup: .venv/.dev .tools/.complete .tools/wheels/.complete ## Install everything for development

demo: .venv/.torch ## Train a tiny Llama on this machine through the chart, and print its report
	.venv/bin/pilothouse run smoke --platform local

# Make exports command-line variables, and the shell reads them from there so that their text stays text.
deploy: .venv/.base ## Install a run: RECIPE=… QUEUE=… BUCKET=… [PLATFORM NAME NAMESPACE SERVICE_ACCOUNT HF_SECRET DRY_RUN=1 ARGS]
	@.venv/bin/pilothouse deploy $${RECIPE:+"$$RECIPE"} $${PLATFORM:+--platform "$$PLATFORM"} \
		$(if $(filter command line,$(origin NAME)),--name "$$NAME") $${NAMESPACE:+--namespace "$$NAMESPACE"} \
		$${QUEUE:+--queue "$$QUEUE"} $${BUCKET:+--bucket "$$BUCKET"} $${HF_SECRET:+--hf-token-secret "$$HF_SECRET"} \
		$${SERVICE_ACCOUNT:+--service-account "$$SERVICE_ACCOUNT"} $(if $(filter-out 0 false no,$(DRY_RUN)),--dry-run) $(ARGS)

setup-tests: setup .tools/bridge/.complete .tools/smollm2/.complete

test: setup-tests ## Run the tests for every change
	$(PYTEST) --no-loadscope-reorder $(ARGS)

test-all: setup-tests .tools/wandb/.complete .tools/newer-bridge/.complete .tools/trl/.complete .tools/nvrx/.complete $(if $(PILOTHOUSE_TEST_NEMO_PYTHON),,.tools/nemo/.complete) ## Run those and the long ones, with the real NeMo 2
	PILOTHOUSE_TEST_NEMO_PYTHON="$${PILOTHOUSE_TEST_NEMO_PYTHON:-$(CURDIR)/.tools/nemo/bin/python}" \
		$(PYTEST) --no-loadscope-reorder --thorough $(ARGS)

test-quick: setup ## Run the tests that need no pods, torch or API server, in about 2 minutes
	$(PYTEST) -m "not slow" $(ARGS)

# It breaks nodes, so a KUBECONFIG that is merely in the environment will not do.
e2e: setup ## Break nodes under smoke runs: KUBECONFIG=… FAULTS=SCRIPT QUEUE=… BUCKET=… [PLATFORM NAMESPACE POOL DEPLOY ARGS]
	@test "$(origin KUBECONFIG)" = "command line" -a -f "$$KUBECONFIG" -a -x "$$FAULTS" -a -n "$$QUEUE" -a -n "$$BUCKET" || \
		{ echo "make e2e needs KUBECONFIG=FILE FAULTS=EXECUTABLE QUEUE=… BUCKET=…; see docs/develop/testing.md" >&2; exit 2; }
	PILOTHOUSE_TEST_KUBECONFIG="$$(realpath "$$KUBECONFIG")" PILOTHOUSE_TEST_FAULTS="$$(realpath "$$FAULTS")" \
		PILOTHOUSE_TEST_NAMESPACE="$$NAMESPACE" PILOTHOUSE_TEST_POOL="$$POOL" \
		PILOTHOUSE_TEST_DEPLOY="--platform $${PLATFORM:-a4x} --queue $$QUEUE --bucket $$BUCKET $$DEPLOY" \
		.venv/bin/pytest tests/e2e --verbose --capture=tee-sys $(ARGS)

gpu-check-files: .venv/.base ## Gather what gpu-check needs into .gpu-check/, under 50 MiB: [GPU_PYTHON=3.12 GPU_ARCH=x86_64]
	.venv/bin/python tools/gather_gpu_check.py --python $(GPU_PYTHON) --arch $(GPU_ARCH)

# It installs nothing, since the machine may have no network.
gpu-check: ## Run the probe, the smoke engine and rehearsals on one GPU, in under 8 minutes
	@$(PYTHON) tools/gpu_check.py $(ARGS)

lint: setup ## Run ruff, mypy, the import rules, shellcheck and helm lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python tools/generate_values.py --check
	.tools/bin/shellcheck $(CHART)/launcher.sh .ci/run .ci/collect-upstream
	.tools/bin/helm lint --strict $(CHART) charts/keeper

format: setup ## Format the Python code
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

generate: .venv/.dev ## Rebuild values.schema.json, train mode's layouts and the generated docs pages
	.venv/bin/python tools/generate_values.py
	.venv/bin/python tools/train_layouts.py
	.venv/bin/python tools/plan_accuracy.py

fit: .venv/.dev ## Fit the planner's constants to the measured runs, in about 3 minutes
	.venv/bin/python tools/fit_planner.py
	.venv/bin/python tools/plan_accuracy.py

bench: setup ## Run the benchmarks; ARGS names some of them
	.venv/bin/python benchmarks/run_all.py $(ARGS)

clean: ## Remove the environment, the tools and build output
	rm -rf .venv .tools .gpu-check dist .*_cache .hypothesis
