PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More than a small machine's cores, since the tests mostly wait. 0 runs them in pytest's own process.
WORKERS ?= 4
NEWEST_PYTHON := 3.15
DEV_TOOLS := build clang-format hypothesis import-linter mypy pytest pytest-asyncio pytest-timeout pytest-xdist ruff \
	types-cffi types-grpcio types-grpcio-health-checking types-grpcio-reflection types-protobuf types-psutil types-PyYAML
BUILD_INPUTS := pyproject.toml setup.py $(wildcard build_ext.py csrc/*.[ch] collector/*/*.proto)
C_FILES := $(wildcard csrc/*.[ch] tests/c/*.[ch])

# Container images often set it. The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run build dev test test-newest test-c test-lab test-all soak parity-v2 bench lint format lock manifests clean

run: build
	$(BIN)/cgpulse run $(ARGS)

build: $(VENV)/built
dev: $(VENV)/built $(VENV)/tools

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

$(VENV)/tools: requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement $<
	touch $@

test: dev
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

# In a copy, since a second build in this tree would replace the extension under other tests.
test-newest:
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && mkdir "$$copy/tree" && \
	git ls-files -z --cached --others --exclude-standard | tar --null -cT - --ignore-failed-read | tar -xC "$$copy/tree" && \
	micromamba create -y -q -p "$$copy/python" -c conda-forge python=$(NEWEST_PYTHON) && \
	$(MAKE) -C "$$copy/tree" test PYTHON="$$copy/python/bin/python" VENV=.venv

test-c:
	$(MAKE) --silent --file tests/c/Makefile

test-lab: dev
	PYTEST=$(BIN)/pytest tests/lab/bin/run-tests $(PARTS)

# The quick tests come first, while the cluster starts and its image is built.
test-all:
	$(MAKE) test-lab PARTS='test host lint test-c test-newest cluster guest race soak'

# 30 minutes in the lab under load and faults. ARGS may be --short or --minutes N.
soak:
	SOAK_ARGS='$(ARGS)' $(MAKE) test-lab PARTS=soak

# Slow, so only on request: the lab's cluster inside an emulated cgroup v2 kernel. Needs root.
parity-v2: dev
	V2GUEST_MEMORY=4G V2GUEST_CPUS=2 MINICLUSTER_STATE=/dev/shm/mc tests/lab/bin/v2guest --timeout 1800 -- sh -c \
		'tests/lab/bin/minicluster up && tests/lab/bin/minicluster exec $(BIN)/pytest tests/lab/cluster/test_parity.py $(ARGS)'

bench: dev
	BENCH_PYTHON=$(BIN)/python bench/run $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) </dev/null

format: dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(C_FILES) </dev/null

lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet . $(DEV_TOOLS)
	sed -i '2,$$d' requirements-dev.txt
	build/lock/bin/pip freeze --exclude cgpulse >>requirements-dev.txt
	# No release of numpy has wheels for both Python 3.11 and 3.15.
	sed -i '/^numpy==/s/$$/; python_version < "3.15"/' requirements-dev.txt

manifests:
	{ echo '# Rendered from deploy/helm/cgpulse by `make manifests`.'; \
	  helm template cgpulse deploy/helm/cgpulse --namespace cgpulse; } >deploy/manifests/cgpulse.yaml

clean:
	rm -rf $(VENV) build dist *.egg-info collector/*/*_pb2.py* collector/sampling/*.so
