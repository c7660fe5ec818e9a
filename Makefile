PYTHON ?= python3
IMAGE ?= triton-model-operator:0.1.0
BUILDER ?= docker

unexport PYTHONDONTWRITEBYTECODE # the tests start Python hundreds of times

BIN := .venv/bin
VENV := .venv/.installed

.PHONY: demo test lint bench soak generate image image-check

demo: $(VENV) ## Serve a model on a local stack. KEEP=1 leaves the stack up.
	$(BIN)/python -m dev.demo $(if $(filter-out 0,$(KEEP)),--keep)

# In the order of the files, so that the long ones start first.
test: $(VENV) ## Run the tests. ARGS goes to pytest.
	$(BIN)/python -m dev.tools
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)
	$(BIN)/python -m dev.bench $(ARGS)

soak: $(VENV)
	$(BIN)/python -m dev.soak $(ARGS)

generate: $(VENV) ## Rewrite the CRD, its reference page and the ArgoCD patch.
	$(BIN)/python -m dev.generate

image: ## Build IMAGE. TORCH_INDEX_URL is the index of PyTorch's CPU builds.
	$(BUILDER) build --tag '$(IMAGE)' --build-arg 'TORCH_INDEX_URL=$(TORCH_INDEX_URL)' $(ARGS) .

image-check: $(VENV) ## Build the image and serve a model with it. Needs root, buildah and debootstrap.
	$(BIN)/python -m dev.image_check $(ARGS)

# Python compiles the few modules that are used, when they are.
$(VENV): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e '.[dev]'
	touch $@
