PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV := .venv
BIN := $(VENV)/bin
# The second variable also pins the build backend, on the pip versions that no longer apply the first to it.
INSTALL := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install
PRINT_VERSION := -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null

.PHONY: demo test constraints require-python

demo: $(VENV)/installed
	$(BIN)/cgx translate cyclegan_export/bundled/samples demo --model bundled --overwrite
	@echo "The translated images are in demo/, the originals in cyclegan_export/bundled/samples/."

# PyTorch's idle threads would spin on the other test process's core.
test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Pins the latest release of every dependency. Run `make test` before committing the result.
constraints: | require-python
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --no-compile --editable '.[dev]' hatchling editables
	build/constraints/bin/pip list --format freeze --exclude-editable --exclude pip > constraints.txt
	rm -r build/constraints

require-python:
	@test "$$($(PYTHON) $(PRINT_VERSION))" = $(PYTHON_VERSION) || { echo "cgx needs Python $(PYTHON_VERSION):" \
	"get it with 'uv python install $(PYTHON_VERSION)' or from python.org, or set PYTHON to its path." >&2; exit 1; }

ifneq ($(shell test -x $(BIN)/pip && $(BIN)/python $(PRINT_VERSION)),$(PYTHON_VERSION))
$(VENV)/pyvenv.cfg: require-python
	$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV)
endif

$(VENV)/installed: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

# The tests import a small part of what is installed, so compiling all of it would cost more than it saves.
$(VENV)/installed-dev: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ $(VENV)/installed
