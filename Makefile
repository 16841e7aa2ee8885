# Each target first installs what it lacks on Debian or Ubuntu, and says so.

CARGO ?= cargo
export CARGO
# Chosen in each recipe, since set-up may only just have installed libclang.
FEATURES = $$(.ci/features)
TEST = $(CARGO) test --locked $(FEATURES) --features testkit,capi
CLIPPY = $(CARGO) clippy --locked --all-targets
DLOPEN = --no-default-features --features verbs-dlopen,cuda,cli
TARGET = $(or $(CARGO_TARGET_DIR),target)
LOOM_TARGET = $(TARGET)/loom
DOC = RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --no-deps $(FEATURES)
PUBLIC_API = .ci/public-api.py $(TARGET)/doc/spinlane
COMPARE = .cache/bench/venv/bin/python -m benches.compare

.PHONY: help demo test test-host test-loom test-verbs test-verbs-ci test-gpu lint
.PHONY: test-efa test-efa-current count-efa test-mlx5 test-mlx5-current test-dlopen test-valgrind bindings
.PHONY: test-direct test-gpu-mlx5 bench-posting
.PHONY: install-c header test-c test-python test-servers test-servers-ci public-api
.PHONY: bench bench-gpu test-nixl wheel
.NOTPARALLEL:

# Valgrind runs one thread at a time, and without fair turns one that spins keeps the rest waiting.
VALGRIND = valgrind --quiet --error-exitcode=1 --fair-sched=yes
VALGRIND_TESTS = every_seed every_target waiting_receives_end read_in_part transport::shm transport::tcp

help:
	@echo 'make demo       move a KV cache between two processes, and verify it'
	@echo 'make test       test-host, test-c, test-loom, test-mlx5 and test-efa, which need no device'
	@echo 'make test-verbs  the RDMA tests on the NICs of this machine, or else on Soft-RoCE in a guest'
	@echo 'make test-mlx5  the RDMA tests through libmlx5, on an emulated NIC'
	@echo 'make test-mlx5-current  the same as RoCE, on the newest rdma-core or that in RDMA_CORE'
	@echo 'make test-efa   the RDMA tests through libefa, on an emulated NIC; also test-efa-current'
	@echo 'make count-efa  the instructions that a page takes there'
	@echo 'make test-direct  all of test-mlx5 with direct posting'
	@echo 'make test-gpu-mlx5  the emulated NIC runs WQEs that a GPU has built'
	@echo 'make test-dlopen  the command with verbs-dlopen: on the emulated NIC, and with no libibverbs'
	@echo 'make test-valgrind  tests of the core under memcheck; takes TESTS'
	@echo 'make test-gpu   the tests that need a GPU'
	@echo 'make test-python  ruff, mypy and pytest on the wheel; downloads PyTorch and a small model'
	@echo 'make test-servers  released vLLM and SGLang on the CPU; downloads them, and takes SERVERS'
	@echo 'make test-nixl  the NIXL back end on each release that it accepts; downloads them, and takes RELEASES'
	@echo 'make wheel      build the wheel for manylinux_2_28 into target/wheels, and check it'
	@echo 'make bench      measure beside the peers, and rewrite docs/performance.md; takes ROWS'
	@echo 'make bench-gpu  the same for the GPU rows; MERGE takes in those of another machine'
	@echo 'make bench-posting  count the instructions of direct posting, verbs and perftest'
	@echo 'make lint       rustfmt, clippy on each feature set, rustdoc, licences, and the list of the public API'
	@echo 'make install-c  install the C library; takes PREFIX, LIBDIR and DESTDIR'
	@echo 'make header     write the C header anew'
	@echo 'make bindings   write the bindings of verbs-dlopen anew'
	@echo 'make public-api write tests/public-api.txt anew'

demo:
	@.ci/setup build
	$(CARGO) run --locked --release $(FEATURES) -- demo

test: test-host test-c test-loom test-mlx5 test-efa

# An integration test spins in two processes, so they run one at a time.
test-host:
	@.ci/setup build c
	$(TEST) --lib --bins
	$(CARGO) build --locked $(FEATURES) --features testkit,capi --examples
	$(TEST) --no-fail-fast --test '*' -- --test-threads=1
	$(TEST) --doc -- --test-threads=1

test-c:
	@.ci/setup build c
	.ci/c-library test

test-python:
	@.ci/setup build lint python
	.ci/python

test-nixl:
	@.ci/setup build lint python
	.ci/python tests/nixl
	.ci/nixl $(RELEASES)

wheel:
	@.ci/setup build python
	.ci/wheel

test-servers:
	@.ci/setup build python
	for server in $(or $(SERVERS),vllm sglang); do .ci/servers $$server || exit; done

test-servers-ci:
	@.ci/setup build python
	.ci/servers vllm -m ci

test-loom:
	@.ci/setup build
	RUSTFLAGS="--cfg spinlane_loom" $(CARGO) test --locked --target-dir $(LOOM_TARGET) \
		--lib --no-default-features --features capi loom_

test-verbs:
	@.ci/setup build c
	.ci/test-verbs $(FEATURES) --features testkit,capi

# What a real kernel adds to test-mlx5: the library's tests, and the faults that leave links alone.
test-verbs-ci:
	@.ci/setup build
	.ci/test-verbs --brief $(FEATURES) --features testkit,capi

test-mlx5:
	@.ci/setup build c
	.ci/test-verbs --emulated $(FEATURES) --features testkit,capi

test-direct:
	SPINLANE_TEST_DIRECT=1 $(MAKE) test-mlx5

test-gpu-mlx5:
	@.ci/setup build
	tests/emulated-nic/run $(TEST) --test conformance -- --ignored with_gpu_and_mlx5

# With the bindings of the wheel, which meets such releases.
test-mlx5-current: export RDMA_CORE ?= $(CURDIR)/.cache/rdma-core
test-mlx5-current:
	@.ci/setup build c rdma-core
	$(CARGO) test --locked $(DLOPEN) --features testkit,capi --test verbs_layout
	EMULATED_NIC_ROCE=1 .ci/test-verbs --emulated $(DLOPEN) --features testkit,capi

test-efa:
	@.ci/setup build
	EMULATED_NIC_EFA=read .ci/test-verbs --emulated $(FEATURES) --features testkit,capi
	EMULATED_NIC_EFA=send tests/emulated-nic/run $(CARGO) test --locked $(FEATURES) --features testkit,capi \
		--test conformance -- --ignored transfers::on_verbs abort::on_verbs --test-threads=1

test-efa-current: export RDMA_CORE ?= $(CURDIR)/.cache/rdma-core
test-efa-current:
	@.ci/setup build rdma-core
	$(CARGO) test --locked $(DLOPEN) --features testkit,capi --lib efadv
	EMULATED_NIC_EFA=write .ci/test-verbs --emulated $(DLOPEN) --features testkit,capi

count-efa:
	@.ci/setup build valgrind
	benches/count-efa

test-dlopen:
	@.ci/setup build
	$(CARGO) test --locked $(DLOPEN) --test cli libibverbs
	tests/emulated-nic/run $(CARGO) test --locked $(DLOPEN) --test cli -- --ignored on_verbs --skip in_guest --skip on_efa

test-valgrind:
	@.ci/setup build valgrind
	SPINLANE_TEST_SEEDS=$${SPINLANE_TEST_SEEDS:-20} $(TEST) --lib \
		--config 'target."cfg(unix)".runner="$(VALGRIND)"' \
		-- --test-threads=1 $(or $(TESTS),$(VALGRIND_TESTS))

test-gpu:
	@.ci/setup build
	$(TEST) --tests -- --ignored on_gpu --test-threads=1

bench:
	@benches/install host
	benches/build spinlane parts
	set -f; $(COMPARE) $(or $(ROWS),host guest)

bench-posting:
	@benches/install host
	benches/posting

bench-gpu:
ifdef MERGE
	@benches/install plots
	$(COMPARE) --merge $(MERGE)
else
	@benches/install gpu
	benches/build spinlane tests
	set -f; $(COMPARE) $(or $(ROWS),gpu)
endif

lint:
	@.ci/setup build lint deny
	$(CARGO) fmt --check
	PATH=$$PATH:$(CURDIR)/.cache/cargo-deny/bin $(CARGO) deny --locked check licenses bans
	$(CLIPPY) $(FEATURES) -- -D warnings
	$(CLIPPY) $(FEATURES) --features testkit,capi -- -D warnings
	$(CLIPPY) --no-default-features -- -D warnings
	$(CLIPPY) --no-default-features --features cuda -- -D warnings
	$(CLIPPY) --no-default-features --features verbs-dlopen,cli -- -D warnings
	$(DOC)
	$(PUBLIC_API) | diff -u tests/public-api.txt - || \
		{ echo 'the public API has changed; if that is meant, run make public-api'; exit 1; }

public-api:
	@.ci/setup build lint
	$(DOC)
	$(PUBLIC_API) >tests/public-api.txt

install-c:
	@.ci/setup build
	.ci/c-library install

bindings:
	@.ci/setup build lint bindgen
	.ci/verbs-bindings

header:
	@.ci/setup c
	.ci/c-library header
