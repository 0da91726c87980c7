PYTHON ?= python3
VENV ?= .venv
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
# Each of these files says that something is installed: kgen alone, or kgen with the tools to test it.
KGEN_READY := $(VENV)/.installed-kgen
DEV_READY := $(VENV)/.installed

.PHONY: demo browser test lint

demo: $(KGEN_READY)
	$(VENV)/bin/python examples/demo.py

browser: $(KGEN_READY)
	$(VENV)/bin/python examples/browser/build.py

test: $(DEV_READY)
	$(VENV)/bin/python -m pytest -n auto -rfEs $(ARGS)

lint: $(DEV_READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

$(KGEN_READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable .
	touch $@

$(DEV_READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable '.[dev]'
	touch $(KGEN_READY) $@
