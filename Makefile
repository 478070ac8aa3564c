# Each target first installs what it needs and is missing; see scripts/setup.sh.

REACH ?= $(or $(CARGO_TARGET_DIR),target)/debug/reach
DEV_TOOLS := target/tools/dev
BENCH_TOOLS := target/tools/bench
TEST_TOOLS := target/tools/test
# clients/python/check.sh checks the types of its client and of examples/langchain, whose libraries it has.
PYTHON_SOURCE = $(shell find examples benches sidecar/src -name '*.py' -not -path 'examples/langchain/*')
PYTEST = REACH="$(REACH)" PYTHONPATH="$(CURDIR)/clients/python/src" $(TEST_TOOLS)/bin/pytest --quiet -p no:cacheprovider
SEED := $(or $(SEED),$(shell date +%s))
SOAK_SECONDS := 180
SOAK = SOAK_SEED=$(SEED) SOAK_SECONDS=$(SOAK_SECONDS) cargo test --locked --test black_box soak::nothing -- --nocapture

.PHONY: help demo test test-all test-clients test-doors test-current-nats soak lint bench schemas dist
# The package manager takes one installation at a time, and cargo is parallel by itself.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-19s%s\n", $$1, $$2 }' Makefile

demo: ## Show discovery, a call, a refused loop, a failover and an experiment
	@scripts/setup.sh cargo cc nats-server python3
	cargo build --locked -p agent-reach
	REACH="$(REACH)" python3 examples/demo.py

test: ## Run the unit and black-box tests, then the demo
	@scripts/setup.sh cargo cc nats-server procps python3-venv
	cargo test --workspace --locked
	REACH="$(REACH)" python3 examples/demo.py

test-all: test test-clients test-doors $(DEV_TOOLS)/installed ## All three, and the tests with Docker, sshd and Prometheus (Debian only)
	@scripts/setup.sh docker compose busybox sshd system-python prometheus systemd-analyze
	TEST_NATS_SERVER="$(CURDIR)/$(DEV_TOOLS)/bin/nats-server" RUST_TEST_THREADS=3 cargo test --workspace --locked --test system

test-clients: ## Package each client, install it elsewhere, and test it there
	@scripts/setup.sh cargo cc git nats-server python3-venv node tsc
	cargo build --locked -p agent-reach
	for client in python typescript rust; do REACH="$(REACH)" clients/$$client/check.sh || exit; done

test-doors: $(TEST_TOOLS)/installed ## Test MCP, A2A, the OpenAPI file, the dashboard and the README from outside
	@scripts/setup.sh cargo cc curl nats-server chromium
	cargo build --locked -p agent-reach
	for suite in protocols browser readme; do $(PYTEST) tests/$$suite || exit; done

test-current-nats: $(DEV_TOOLS)/installed ## Run the black-box tests against a current nats-server
	@scripts/setup.sh cargo cc procps python3
	TEST_NATS_SERVER="$(CURDIR)/$(DEV_TOOLS)/bin/nats-server" cargo test --workspace --locked --test black_box

soak: $(DEV_TOOLS)/installed ## Run the fault test for minutes, on one server and on a cluster; SEED=n repeats a run
	@scripts/setup.sh cargo cc nats-server python3
	SOAK_NODES=1 $(SOAK)
	SOAK_NODES=3 TEST_NATS_SERVER="$(CURDIR)/$(DEV_TOOLS)/bin/nats-server" $(SOAK)

lint: $(DEV_TOOLS)/installed ## Check the format, lints and types; test-clients checks the types of the clients
	@scripts/setup.sh cargo cc rustfmt clippy
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --test system --locked -- -D warnings
	$(DEV_TOOLS)/bin/ruff check
	$(DEV_TOOLS)/bin/ruff format --check
	$(DEV_TOOLS)/bin/mypy --strict $(PYTHON_SOURCE)

bench: $(BENCH_TOOLS)/installed ## Run the benchmarks; options go in ARGS="..."
	@scripts/setup.sh cargo cc curl nats-server procps wrk nginx redis-server tsp prometheus node tsc
	cargo build --release --workspace --locked
	$(BENCH_TOOLS)/bin/python benches/run.py $(ARGS)

schemas: ## Regenerate the JSON Schema and OpenAPI files in schemas/
	@scripts/setup.sh cargo cc
	UPDATE_SCHEMAS=1 cargo test --workspace generated_files_are_current

dist: ## Build the program with its completions, and the clients' packages, into target/dist
	@scripts/setup.sh cargo cc python3-venv node tsc
	cargo build --release --locked -p agent-reach
	scripts/dist.sh "$(or $(CARGO_TARGET_DIR),target)/release/reach" target/dist

$(DEV_TOOLS)/installed: scripts/requirements.txt
$(BENCH_TOOLS)/installed: benches/requirements.txt
$(TEST_TOOLS)/installed: tests/requirements.txt
$(DEV_TOOLS)/installed $(BENCH_TOOLS)/installed $(TEST_TOOLS)/installed:
	@scripts/setup.sh cargo python3-venv
	python3 -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $^
	@touch $@
