PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST := .venv/oldest

.PHONY: install demo shapes ablations bench test test-oldest test-wheel lint

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[demo,heic,java-metrics,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/msgen ask examples/photos/coffee.jpg "What is next to the cup?" --draw runs/demo.png

shapes: runs/shapes/model.safetensors
	$(BIN)/python examples/draw_answers.py runs/shapes runs/shapes-data/test.jsonl runs/shapes.png

runs/shapes-data/test.jsonl: | $(INSTALLED)
	rm -rf runs/shapes-data
	$(BIN)/msgen prepare --shapes 20000 --validation 0.02 --test 0.02 --output runs/shapes-data

runs/shapes/model.safetensors: | runs/shapes-data/test.jsonl $(INSTALLED)
	$(BIN)/msgen train examples/recipes/shapes.yaml --resume_from_checkpoint last

ablations: $(INSTALLED)
	$(BIN)/python benchmarks/ablations.py

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py $(if $(MSGEN_DATA),--gqa $(MSGEN_DATA)/gqa)

test: $(INSTALLED)
	$(BIN)/pytest

# Generation and loading on the oldest Transformers that a checkpoint's own code supports. Its cache argument has another
# name, and its argument parser fails on Python 3.15, which is why the package asks for a newer one.
# The newer huggingface_hub announces a pytest plug-in that the older one lacks.
test-oldest: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(OLDEST) --requirement .ci/oldest.txt
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/python -c 'import transformers; assert transformers.__version__ == "5.17.0"'
	PYTHONPATH=$(CURDIR)/$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest \
		tests/test_generation.py tests/test_loading.py tests/test_pipeline.py \
		tests/test_adapters.py::test_adapters_reload_in_a_new_process_through_every_loader

# The wheel, in a new environment outside the checkout. That borrows the dependencies, which take gigabytes.
test-wheel: $(INSTALLED)
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder" "$(CURDIR)/build"' EXIT; rm -rf build; \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $$folder .; \
	$(PYTHON) -m venv $$folder/env; \
	$$folder/env/bin/pip install --quiet --no-deps $$folder/*.whl; \
	echo $(CURDIR)/.venv/lib/python*/site-packages > "$$(echo $$folder/env/lib/python*/site-packages)/borrowed.pth"; \
	cd $$folder; \
	env/bin/python -c 'import sys, msgen.pages.demo as demo; assert demo.SAMPLE.relative_to(sys.prefix) and demo.SAMPLE.exists()'; \
	env/bin/msgen ask $(CURDIR)/examples/photos/coffee.jpg "Is there a spoon?" --min_score 0.5 | grep "Answer: yes"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
