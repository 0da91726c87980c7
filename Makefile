PYTHON ?= python3
VENV ?= .venv
READY := $(VENV)/.installed

.PHONY: demo browser test lint

demo: $(READY)
	$(VENV)/bin/python examples/demo.py

browser: $(READY)
	$(VENV)/bin/python examples/browser/build.py

test: $(READY)
	$(VENV)/bin/python -m pytest -n auto -rfEs $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
