LINT := target/python/lint/bin

TARGET := $(shell rustc -vV | sed -n 's/^host: //p')
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE := paceline:$(VERSION)
BUILDER ?= $(firstword $(foreach tool,docker podman buildah,$(shell command -v $(tool))))

.PHONY: build dist image push demo test soak lint python test-tools

build:
	cargo build --locked

# With --target, the flag spares the build scripts and macros, which cannot be static.
dist:
	RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target $(TARGET) \
	    --bin agent --bin coordinator --bin paceline
	mkdir -p target/dist
	cp $(addprefix target/$(TARGET)/release/,agent coordinator paceline) target/dist/

image: dist
	$(or $(BUILDER),$(error install docker, podman or buildah)) build -f images/Dockerfile -t $(IMAGE) target/dist

push: image
	$(BUILDER) tag $(IMAGE) $(or $(REGISTRY),$(error set REGISTRY, as in REGISTRY=registry.example/team))/$(IMAGE)
	$(BUILDER) push $(REGISTRY)/$(IMAGE)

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
