# docs/development.md describes each target.

PG_CONFIG ?= pg_config
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/vector_ann
CARGO_TARGET_DIR ?= target
ANN_DATA ?= $(CACHE)/data
PACKAGE_DIR ?= build/packages
export PG_CONFIG ANN_DATA DESTDIR
MAKEFLAGS += --no-print-directory

pg = $(shell '$(PG_CONFIG)' --$(1) 2>/dev/null)

# The benchmark wants pgvector: where the default installation has none, conda-forge's serves.
ifeq ($(filter bench,$(MAKECMDGOALS)) $(origin PG_CONFIG),bench file)
PG ?= $(if $(wildcard $(call pg,pkglibdir)/vector.so),,$(if $(shell command -v micromamba),18))
endif

# PG=18 takes that version of PostgreSQL from conda-forge.
ifneq ($(PG),)
conda_pg_config := $(CACHE)/pg$(PG)/bin/pg_config
PG_CONFIG := $(conda_pg_config)
endif

major := $(shell echo '$(call pg,version)' | sed -E 's/^[^0-9]*([0-9]*).*/\1/')
version := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" vector_ann.control)
pgrx_version := $(shell sed -n 's/^pgrx = .*"=\([0-9.]*\)".*/\1/p' Cargo.toml)

.PHONY: all install install-as-vector package clean setup test test-core test-server test-arm64 \
	test-no-avx test-clients test-examples soak fuzz lint lint-extension examples demo bench formats \
	run-clippy run-pgrx-tests run-pytest run-demo run-bench run-formats
.NOTPARALLEL:
.DELETE_ON_ERROR:

# --- Build and install ---

out := build/pg$(major)
copied := vector_ann.control LICENSE scripts/install sql/renumber.sql $(wildcard sql/vector_ann--*--*.sql)
rust := Cargo.toml Cargo.lock build.rs $(shell find src crates -name '*.rs' -o -name Cargo.toml)
includes := -idirafter '$(CURDIR)/scripts/include'
c_flags := CC_SHELL_ESCAPED_FLAGS=1 CFLAGS="$(includes) $$CFLAGS" \
	BINDGEN_EXTRA_CLANG_ARGS="$(includes) $$BINDGEN_EXTRA_CLANG_ARGS"

# Real files, so that `make && sudo make install` needs no Rust under root.
all: $(out)/vector_ann.so $(out)/vector_ann--$(version).sql

$(out)/vector_ann.so: $(rust)
	$(if $(major),,$(error $(PG_CONFIG) does not run: set PG_CONFIG, or run `make setup`))
	$(c_flags) PGRX_PG_CONFIG_PATH='$(PG_CONFIG)' \
		cargo build --release --lib --no-default-features --features pg$(major)
	install -D $(CARGO_TARGET_DIR)/release/libvector_ann.so $@

$(out)/vector_ann--$(version).sql: sql $(wildcard sql/*.sql) $(copied)
	mkdir -p $(out) && rm -f $(out)/*.sql && cp $(copied) $(out) && echo $(major) > $(out)/major
	cat $(sort $(wildcard sql/[0-9][0-9]_*.sql)) > $@

install: all
	$(out)/install

install-as-vector: all
	$(out)/install --as-vector

package: all
	scripts/package $(out) $(version) $(major) $(PACKAGE_DIR)

clean:
	rm -rf build $(CARGO_TARGET_DIR) tests/clients/node/node_modules

# --- Set-up ---

python := build/venv/bin/python
pgrx_root := $(CACHE)/cargo-pgrx-$(pgrx_version)
arm64_rustc := $(CACHE)/rust-1.94.0/bin/rustc

setup: $(conda_pg_config)
	@scripts/setup

$(CACHE)/pg%/bin/pg_config:
	micromamba create -yq -p '$(CACHE)/pg$*' -c conda-forge postgresql=$* pgvector

# A whole toolchain, because a standard library fits only the compiler that built it.
$(CACHE)/rust-%/bin/rustc:
	micromamba create -yq -p '$(CACHE)/rust-$*' -c conda-forge --no-deps rust=$* \
		rust-std-x86_64-unknown-linux-gnu=$* rust-std-aarch64-unknown-linux-gnu=$*

build/venv/%.installed: pyproject.toml
	python3 -m venv build/venv
	$(python) -m pip install -q 'pip>=25.1'
	$(python) -m pip install -q --group $*
	@touch $@

# An environment of their own, because LangChain holds pgvector-python to an old release.
build/frameworks/installed: pyproject.toml build/venv/drivers.installed
	python3 -m venv --without-pip $(@D)
	$(python) -m pip --python $(@D) install -q --no-compile --group frameworks
	@touch $@

tests/clients/node/node_modules: tests/clients/node/package-lock.json
	command -v npm >/dev/null || scripts/setup npm
	npm ci --prefix $(@D) --silent

# Runs targets on a temporary copy of the installation, so that the original stays as it is.
privately = copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && trap 'exit 130' INT TERM && \
	pg_config=$$(python3 -m scripts.installation "$$PG_CONFIG" "$$copy") && \
	$(MAKE) PG_CONFIG="$$pg_config" DESTDIR= $(1)
# The build comes first and uses the original, whose fixed path lets cargo keep the bindings.
installed = $(MAKE) all && $(call privately,install $(1))

# --- Checks, demo and benchmark ---

core := --workspace --exclude vector_ann
kernels := --package vector_ann_kernels --lib

test: test-core test-server

test-core: setup
	cargo test $(core)

test-server: setup build/venv/test.installed
	@PATH="$(pgrx_root)/bin:$$PATH" cargo-pgrx --version 2>/dev/null | grep -qw '$(pgrx_version)' || \
		CARGO_PROFILE_DEV_DEBUG=false cargo install cargo-pgrx --version $(pgrx_version) \
		--locked --debug --no-default-features --root '$(pgrx_root)'
	@$(call privately,run-pgrx-tests)
	@$(call installed,run-pytest)

test-clients: setup build/frameworks/installed tests/clients/node/node_modules
	@$(call installed,run-pytest PYTEST_ARGS="-m clients $(PYTEST_ARGS)")

test-examples: examples build/venv/test.installed
	@$(call installed,run-pytest PYTEST_ARGS="-m examples $(PYTEST_ARGS)")

# SOAK is the share of the full amounts: at 1, well over an hour.
SOAK ?= 1
soak_tests := $(patsubst %,tests/test_%.py,check crash replica concurrency resources cancel mutations \
	odd_numbers no_avx scale)

soak: setup build/venv/test.installed
	SOAK=$(SOAK) cargo test --package vector_ann_search --test core damage::
	SOAK=$(SOAK) cargo test $(kernels) digits::
	@export SOAK=$(SOAK) && $(call installed,run-pytest PYTEST_ARGS='$(soak_tests) $(PYTEST_ARGS)')

# Seconds for each target.
FUZZ ?= 300
fuzz_root := $(CACHE)/cargo-fuzz

# The sanitizer is an unstable feature, which RUSTC_BOOTSTRAP lets a stable compiler use.
run_fuzzer = PATH="$(fuzz_root)/bin:$$PATH" RUSTC_BOOTSTRAP=1 cargo fuzz run --codegen-units 16 $(1) -- \
	-max_total_time=$(FUZZ) -timeout=60 -dict=fuzz/words.dict

# libFuzzer lengthens its inputs only after hundreds of runs. `pages` makes a few a second, and an edit takes 8 bytes.
fuzz: setup
	scripts/setup g++
	cargo install cargo-fuzz --version 0.13.2 --locked --debug --root '$(fuzz_root)'
	$(call run_fuzzer,text)
	$(call run_fuzzer,binary)
	$(call run_fuzzer,pages) -len_control=0 -max_len=65

test-arm64: setup $(arm64_rustc)
	scripts/setup qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	RUSTC='$(arm64_rustc)' CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu' \
		cargo test $(kernels) --target aarch64-unknown-linux-gnu

test-no-avx: setup
	scripts/setup qemu-user
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='qemu-x86_64 -cpu Nehalem' cargo test $(kernels)

lint: setup build/venv/lint.installed lint-extension
	cargo clippy $(core) --all-targets -- -D warnings
	cargo fmt --all --check
	$(python) -m ruff format --check
	$(python) -m ruff check
	$(python) -m mypy

lint-extension: setup
	@$(call privately,run-clippy)

examples: setup build/venv/examples.installed

demo: examples
	@$(call installed,run-demo)

bench: setup build/venv/bench.installed
	@$(call installed,run-bench)

formats: setup build/venv/test.installed
	@$(call installed,run-formats)

# --- Steps that run on the copy ---

# Cargo rebuilds the bindings when these variables change, so pg_config is found through PATH.
# The workaround that is turned off would compile every dependency a second time.
debug_env := $(c_flags) PATH="$(call pg,bindir):$(pgrx_root)/bin:$$PATH" \
	PGRX_PG_CONFIG_PATH=pg_config CARGO_PGRX_DISABLE_GC_SECTIONS_WORKAROUND=1
debug_features := --no-default-features --features 'pg$(major) pg_test'

run-clippy:
	$(debug_env) cargo clippy --all-targets $(debug_features) -- -D warnings

run-pgrx-tests:
	@rm -rf $(CARGO_TARGET_DIR)/debug/vector_ann-pg$(major)
	$(debug_env) scripts/test-pgrx pg$(major) $(debug_features)

run-pytest:
	$(python) -m pytest $(PYTEST_ARGS)

run-demo:
	@$(python) -m scripts.demo

run-bench:
	@$(python) -m bench $(SETS) $(BENCH_ARGS)
	@$(if $(filter words-300,$(SETS)),$(python) -m bench.paper)

run-formats:
	$(python) -m scripts.formats tests/formats/$(version).tar.xz
