VERSION := $(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
HAS_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'

# The first interpreter of that version: on the PATH, or installed by uv or pyenv.
PYTHON ?= $(shell for python in python$(VERSION) python3 python "$$(uv python find --system $(VERSION) 2>/dev/null)" \
	"$$(pyenv prefix $(VERSION) 2>/dev/null)/bin/python"; do "$$python" $(HAS_VERSION) 2>/dev/null && echo "$$python" && break; done)

.PHONY: install serve test lint bench constraints

# For example: make install EXTRAS=box2d,mujoco
install: .venv/installed $(if $(findstring box2d,$(EXTRAS)),.venv/installed-box2d)
	$(if $(EXTRAS),$(PIP) --editable '.[$(EXTRAS)]')

serve: .venv/installed
	$(BIN)/gridarena serve $(ARGS)

# The tests start hundreds of processes, and without bytecode each would compile the source again.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev .venv-peers/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	@"$(PYTHON)" $(HAS_VERSION) 2>/dev/null || { \
		echo "GridArena needs Python $(VERSION), the newest that ONNX Runtime supports, and none was found."; \
		echo "Install it with 'uv python install $(VERSION)', 'pyenv install $(VERSION)' or your package manager,"; \
		echo "or name it: make PYTHON=/path/to/python$(VERSION)"; exit 1; } >&2
	"$(PYTHON)" -m venv .venv

# Python asks an editable install's import hook last, and would first take any directory named gridarena beside a script,
# such as this clone, for a namespace package. A regular package on sys.path takes precedence, so a link is put there.
.venv/installed: pyproject.toml constraints.txt .python-version | $(BIN)/pip
	@$(BIN)/python $(HAS_VERSION) || { echo ".venv does not have Python $(VERSION). Delete it and run make again." >&2; exit 1; }
	$(PIP) --editable .
	mkdir -p .venv/linked && ln -sfn ../../gridarena .venv/linked/gridarena
	echo ../../../linked > .venv/lib/python$(VERSION)/site-packages/gridarena-linked.pth
	$(BIN)/gridarena compile
	@touch $@

# Box2D has no wheel. Its build runs swig without declaring it, and pip's isolated build could not import that.
.venv/installed-box2d: .venv/installed
	@command -v $(firstword $(CXX)) >/dev/null || { echo "Box2D is built from source, and needs a C++ compiler such as g++." >&2; exit 1; }
	$(PIP) swig setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation box2d-py
	@touch $@

.venv/installed-dev: .venv/installed-box2d
	$(PIP) --editable '.[dev,cluster,lti]'
	@touch $@

# The other Minigrid engines bring JAX, so they get an environment of their own.
.venv-peers/installed: benchmarks/peers/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@
