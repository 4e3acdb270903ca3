# docs/development.md describes each target.

PG_CONFIG ?= pg_config
CARGO_TARGET_DIR ?= target

pg = $(shell $(PG_CONFIG) --$(1))
major := $(shell $(PG_CONFIG) --version 2>/dev/null | sed -E 's/^[^0-9]*([0-9]+).*/\1/')
version := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" vector_ann.control)
library := build/pg$(major)/vector_ann.so
extension_dir = $(DESTDIR)$(call pg,sharedir)/extension

features = --no-default-features --features pg$(major)
includes = -I$(call pg,includedir) -idirafter $(CURDIR)/scripts/include
cargo = PGRX_PG_CONFIG_PATH='$(PG_CONFIG)' CFLAGS="$${CFLAGS:-$(includes)}" \
	BINDGEN_EXTRA_CLANG_ARGS="$${BINDGEN_EXTRA_CLANG_ARGS:-$(includes)}" cargo

.PHONY: all install

all: $(library)

# A file target, so that `make && sudo make install` needs no Rust under root.
$(library): Cargo.toml Cargo.lock build.rs $(shell find src crates -name '*.rs' -o -name Cargo.toml)
	$(cargo) build --release --lib $(features)
	install -D $(CARGO_TARGET_DIR)/release/libvector_ann.so $@

install: $(library)
	install -D -m 755 $(library) '$(DESTDIR)$(call pg,pkglibdir)/vector_ann.so'
	install -d '$(extension_dir)'
	install -m 644 vector_ann.control $(wildcard sql/vector_ann--*--*.sql) '$(extension_dir)'
	cat $(sort $(wildcard sql/[0-9][0-9]_*.sql)) \
		| install -m 644 /dev/stdin '$(extension_dir)/vector_ann--$(version).sql'
