LINT := target/python/lint/bin

.PHONY: build demo test soak lint python test-tools

build:
	cargo build --locked

demo: build
	scripts/python-env.sh dgl
	scripts/demo.sh

# The tests that plain `cargo test` leaves out start whole frameworks, so few run at a time.
test: python test-tools
	cargo test --locked
	cargo test --locked -- --ignored --test-threads 2

soak: python test-tools
	PACELINE_TEST_SEEDS=1000000 cargo test --locked --profile soak -p paceline-agent --lib random_faults -- --ignored --nocapture
	PACELINE_TEST_FAULTS=50 cargo test --locked --test blackbox soak -- --ignored --nocapture

lint:
	scripts/python-env.sh lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(LINT)/ruff check
	$(LINT)/ruff format --check
	$(LINT)/mypy agent/python
	for example in examples/*/train.py; do $(LINT)/mypy "$$(dirname "$$example")" || exit; done
	$(LINT)/shellcheck .ci/run $$(git ls-files '*.sh')

python:
	scripts/python-env.sh dgl
	scripts/python-env.sh recent
	scripts/python-env.sh oldest

test-tools:
	scripts/test-tools.sh
