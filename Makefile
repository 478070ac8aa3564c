# Each target first installs what it needs and is missing; see scripts/setup.sh.

REACH ?= $(or $(CARGO_TARGET_DIR),target)/debug/reach
DEV_TOOLS := target/tools/dev
BENCH_TOOLS := target/tools/bench
TEST_TOOLS := target/tools/test
# clients/python/check.sh checks the types of its client and of examples/langchain, whose libraries it has.
PYTHON_SOURCE = $(shell find examples benches sidecar/src -name '*.py' -not -path 'examples/langchain/*')
PYTEST = REACH="$(REACH)" PYTHONPATH="$(CURDIR)/clients/python/src" $(TEST_TOOLS)/bin/pytest --quiet -p no:cacheprovider
# The nats-server of the tests and benchmarks. `reach` takes the newest that it finds.
NATS := target/tools/nats
OLDEST_NATS := target/tools/nats-2.10
RELEASED := target/tools/released
export PATH := $(CURDIR)/$(NATS)/bin:$(PATH)
ifeq ($(shell uname -s),Darwin)
GET_NATS = scripts/setup.sh nats-server
else
GET_NATS = test -x $(NATS)/bin/nats-server || $(REACH) setup --fetch-nats --data-dir $(NATS)
endif
STORAGE_TESTS := storage:: provisioning:: managed_server:: task_recovery:: job_recovery:: late_writes:: soak::nothing
SEED := $(or $(SEED),$(shell date +%s))
SOAK_SECONDS := 180
SOAK = SOAK_SEED=$(SEED) SOAK_SECONDS=$(SOAK_SECONDS) cargo test --workspace --locked --test black_box soak::nothing -- --nocapture

.PHONY: help demo test test-all test-clients test-doors test-oldest-nats soak lint bench schemas dist
# The package manager takes one installation at a time, and cargo is parallel by itself.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-19s%s\n", $$1, $$2 }' Makefile

demo: ## Show discovery, a call, a refused loop, a failover and an experiment
	@scripts/setup.sh cargo cc python3
	cargo build --locked -p agent-reach
	@$(GET_NATS)
	REACH="$(REACH)" python3 examples/demo.py

test: ## Run the unit and black-box tests, then the demo
	@scripts/setup.sh cargo cc bubblewrap git procps python3-venv
	cargo test --workspace --locked --no-run
	@$(GET_NATS)
	cargo test --workspace --locked
	REACH="$(REACH)" python3 examples/demo.py

test-all: test test-clients test-doors $(RELEASED)/built ## All three, and the system tests: Docker, sshd, power cuts, upgrades (Debian 12, as root)
	@scripts/setup.sh docker compose busybox sshd system-python prometheus systemd-analyze mkfs.ext4
	RUST_TEST_THREADS=3 cargo test --workspace --locked --test system

test-clients: ## Package each client, install it elsewhere, and test it there
	@scripts/setup.sh cargo cc bubblewrap git python3-venv node tsc
	cargo build --locked -p agent-reach
	@$(GET_NATS)
	for client in python typescript rust; do REACH="$(REACH)" clients/$$client/check.sh || exit; done

test-doors: $(TEST_TOOLS)/installed ## Test MCP, A2A, the OpenAPI file, the dashboard and the README from outside
	@scripts/setup.sh cargo cc bubblewrap curl chromium
	cargo build --locked -p agent-reach
	@$(GET_NATS)
	for suite in protocols browser readme; do $(PYTEST) tests/$$suite || exit; done

test-oldest-nats: ## Run the black-box tests that touch storage against nats-server 2.10 (Debian only)
	@scripts/setup.sh cargo cc procps python3
	cargo test --workspace --locked --no-run
	@test -x $(OLDEST_NATS)/bin/nats-server || $(REACH) setup --fetch-nats --debian-suite trixie --data-dir $(OLDEST_NATS)
	TEST_NATS_SERVER="$(CURDIR)/$(OLDEST_NATS)/bin/nats-server" cargo test --workspace --locked --test black_box -- $(STORAGE_TESTS)

soak: ## Run the fault test for minutes, on one server and on a cluster; SEED=n repeats a run
	@scripts/setup.sh cargo cc python3
	cargo test --workspace --locked --no-run
	@$(GET_NATS)
	SOAK_NODES=1 $(SOAK)
	SOAK_NODES=3 $(SOAK)

lint: $(DEV_TOOLS)/installed ## Check the format, lints and types; test-clients checks the types of the clients
	@scripts/setup.sh cargo cc rustfmt clippy
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --test system --locked -- -D warnings
	$(DEV_TOOLS)/bin/ruff check
	$(DEV_TOOLS)/bin/ruff format --check
	$(DEV_TOOLS)/bin/mypy --strict $(PYTHON_SOURCE)

bench: REACH = $(or $(CARGO_TARGET_DIR),target)/release/reach
bench: $(BENCH_TOOLS)/installed ## Run the benchmarks; options go in ARGS="..."
	@scripts/setup.sh cargo cc bubblewrap curl procps wrk nginx redis-server tsp prometheus node tsc
	cargo build --release --workspace --locked
	@$(GET_NATS)
	$(BENCH_TOOLS)/bin/python benches/run.py $(ARGS)

schemas: ## Regenerate the JSON Schema and OpenAPI files in schemas/
	@scripts/setup.sh cargo cc
	UPDATE_SCHEMAS=1 cargo test --workspace generated_files_are_current

dist: ## Build the program with its completions, and the clients' packages, into target/dist
	@scripts/setup.sh cargo cc python3-venv node tsc
	cargo build --release --locked -p agent-reach
	scripts/dist.sh "$(or $(CARGO_TARGET_DIR),target)/release/reach" target/dist

$(RELEASED)/built: scripts/build-released.sh
	scripts/build-released.sh $(RELEASED)
	@touch $@

$(DEV_TOOLS)/installed: scripts/requirements.txt
$(BENCH_TOOLS)/installed: benches/requirements.txt
$(TEST_TOOLS)/installed: tests/requirements.txt
$(DEV_TOOLS)/installed $(BENCH_TOOLS)/installed $(TEST_TOOLS)/installed:
	@scripts/setup.sh cargo python3-venv
	python3 -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $^
	@touch $@
