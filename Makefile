LINT := target/python/lint/bin

TARGET := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE := paceline:$(VERSION)
BUILDER ?= $(firstword $(foreach tool,docker podman buildah,$(shell command -v $(tool))))

# Packed relocations spare each agent half a MiB of pages. A static program needs glibc 2.36 to apply them.
CAN_PACK := $(shell getconf GNU_LIBC_VERSION 2>/dev/null | awk -F'[ .]' '$$2 > 2 || $$3 >= 36')
# With --target, the flags spare the build scripts and macros, which cannot be static.
STATIC := RUSTFLAGS='-C target-feature=+crt-static$(if $(CAN_PACK), -C link-arg=-zpack-relative-relocs)'
# CI sets `dev`, which builds much faster.
DIST_PROFILE ?= release
BUILD := --locked --profile $(DIST_PROFILE) --target $(TARGET)
BUILT := target/$(TARGET)/$(DIST_PROFILE:dev=debug)

# Left out of `make test`, so that CI ends within the hour. Most repeat one of its tests with another framework or fault.
LONG := $(addprefix checkpoint_soak::,lightning deepspeed fsdp2) soak::random disks::long \
	$(patsubst %,corpus::%::names,deepspeed fsdp) $(addprefix auto_resume::nor_,behind under) \
	bad_loss::lightning partial_restores::long any_writer::long generated_scripts::long \
	survivors::long loops::long loops::nor_under exact_resumes::long exact_resumes::so_does_lightning one_flag::long versions::long \
	$(addprefix auto_resume::,nor_does_a_crash our_saves a_sharded_save) plain_loops::or_between \
	history::long stalls::long_evaluations real_dgl::a_strangers_probe real_jax::long real_keras::long \
	disks::two_machines_go_back real_s3::a_warm_spare auto_resume::the_best_checkpoint \
	survivors::nor_does_trainer_with_lora survivors::nor_in_trainers warm::real_dgl warm::lightnings_spare \
	kept_partitions::so_does_graphbolts real_frameworks::a_wrapper_around_accelerate real_keras::a_mirrored_fit_on_a_mounted \
	auto_resume::a_preemption_costs_lightning real_launchers::plain_deepspeed

.PHONY: build dist wheel image push release check-oldest-rust demo test test-long test-gpu test-newest test-cluster test-install test-release soak bench lint python test-tools

build:
	cargo build --locked

dist:
	$(STATIC) cargo build $(BUILD) -p paceline
	install -sD $(BUILT)/paceline target/dist/paceline
	for name in agent coordinator; do install -s $(BUILT)/paceline-$$name target/dist/$$name || exit; done

# Static programs need no library at all, so the oldest tag fits.
wheel:
	scripts/python-env.sh maturin
	rm -rf target/wheels
	$(STATIC) target/python/maturin/bin/maturin build $(BUILD) --strip --compatibility manylinux2014 --out target/wheels

image: dist
	$(or $(BUILDER),$(error install docker, podman or buildah)) build -f images/Dockerfile -t $(IMAGE) target/dist

ifneq ($(filter push,$(MAKECMDGOALS)),)
$(if $(REGISTRY),,$(error set REGISTRY, as in REGISTRY=registry.example/team))
endif

push: image
	$(BUILDER) tag $(IMAGE) $(REGISTRY)/$(IMAGE)
	$(BUILDER) push $(REGISTRY)/$(IMAGE)

release: wheel image
	scripts/python-env.sh helm
	scripts/release.sh $(VERSION) $(IMAGE) $(BUILDER)

# The version that Cargo.toml claims.
check-oldest-rust:
	scripts/python-env.sh rust
	PATH=$(CURDIR)/target/python/rust/bin:$$PATH cargo check --locked --target-dir target/oldest-rust

demo: build
	scripts/python-env.sh dgl
	scripts/demo.sh
	scripts/python-env.sh older
	scripts/demo-resume.sh

# The tests that plain `cargo test` leaves out start whole frameworks, so few run at a time.
test: python test-tools
	$(LINT)/python -B -m pytest -q -p no:cacheprovider -o pythonpath=python python/tests
	cargo test --locked
	cargo test --locked -- --ignored --test-threads 2 $(addprefix --skip ,cluster:: release:: $(LONG))
	cargo test --locked --test blackbox -- --ignored release::fixtures::

test-long: python test-tools
	cargo test --locked --test blackbox -- --ignored --test-threads 2 $(LONG)

# It needs only the static agent and a Python with PyTorch. Without cargo, it takes the agent that is there.
PYTHON ?= python3
AGENT ?= target/dist/agent
test-gpu: $(if $(and $(filter file,$(origin AGENT)),$(shell command -v cargo)),dist)
	$(PYTHON) -B tests/gpu/main.py --device cuda --agent $(AGENT)

# It leaves the versions that it has tried in docs/versions.md.
test-newest:
	PACELINE_UNPINNED=1 PACELINE_TEST_UPDATE=1 $(MAKE) test

test-cluster: dist
	scripts/python-env.sh dgl
	scripts/python-env.sh recent
	scripts/python-env.sh helm
	scripts/test-cluster.sh

test-install: wheel
	scripts/python-env.sh dgl
	scripts/test-install.sh

test-release:
	scripts/build-release.sh
	cargo test --locked --test blackbox -- --include-ignored --test-threads 3 release::

soak: python test-tools
	PACELINE_TEST_SEEDS=1000000 cargo test --locked --profile soak -p paceline-core --lib random_faults -- --ignored --nocapture
	PACELINE_TEST_FAULTS=50 cargo test --locked --test blackbox soak:: -- --ignored --nocapture --test-threads 2
	PACELINE_TEST_OPTIONS=--auto-resume cargo test --locked --test blackbox generated_scripts:: -- --ignored --skip long
	PACELINE_TEST_CORPUS=1 cargo test --locked --test blackbox corpus:: -- --ignored --nocapture --test-threads 2
	PACELINE_TEST_FAULTS=1023 cargo test --locked --test blackbox blame:: -- --ignored --nocapture

# ROWS chooses some, as in ROWS='restart gloo'.
bench: dist
	$(STATIC) cargo build $(BUILD) -p paceline --example swarm
	install -D $(BUILT)/examples/swarm target/bench/swarm
	scripts/python-env.sh recent
	scripts/python-env.sh dgl
	scripts/python-env.sh stores
	scripts/python-env.sh nvrx || echo 'going on without ft_launcher'
	target/python/recent/bin/python3 -B tests/bench/main.py $(ROWS)

lint:
	scripts/python-env.sh lint
	scripts/python-env.sh deny
	cargo fmt --check
	target/python/deny/bin/cargo-deny --locked check licenses bans sources
	tree=$$(cargo tree --locked -p paceline-core --prefix none) && ! echo "$$tree" | grep -E '^(tokio|tonic|nix) '
	cargo clippy --locked --all-targets -- -D warnings
	$(LINT)/ruff check
	$(LINT)/ruff format --check
	$(LINT)/mypy python/paceline python/sitecustomize.py
	for example in examples/*/train.py; do $(LINT)/mypy "$$(dirname "$$example")" || exit; done
	$(LINT)/shellcheck .ci/run $$(git ls-files '*.sh')

python:
	scripts/python-env.sh dgl
	scripts/python-env.sh recent
	scripts/python-env.sh extras
	scripts/python-env.sh older
	scripts/python-env.sh early
	scripts/python-env.sh torch-2.8
	scripts/python-env.sh torch-2.14
	scripts/python-env.sh oldest
	scripts/python-env.sh lint
	scripts/python-env.sh stores

test-tools:
	scripts/test-tools.sh
