# Everything that is built or downloaded stays outside the checkout, under CACHE.
BUCKETLINE_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bucketline
CACHE := $(abspath $(BUCKETLINE_CACHE))
PYTHON ?= python3
VENV := $(CACHE)/venv
BIN := $(VENV)/bin
INSTALL := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python"
BENCHMARK := PYTHON="$(BIN)/python" tests/benchmarks/run
# Which tests failed, and why, can be read there after the output is gone.
pytest = "$(BIN)/python" -m pytest --junit-xml "$(CACHE)/reports/$(1).xml"
# One profile and one feature set for the wheel and the tests, so that wasmtime is compiled once.
CARGO_SELECTION := --release --workspace --locked

export BUCKETLINE_CACHE := $(CACHE)
export CARGO_TARGET_DIR := $(CACHE)/target
export PYO3_BUILD_EXTENSION_MODULE := 1
export PYTHONPYCACHEPREFIX := $(CACHE)/pycache
unexport PYTHONDONTWRITEBYTECODE
export RUFF_CACHE_DIR := $(CACHE)/ruff
export MYPY_CACHE_DIR := $(CACHE)/mypy

need = @command -v $(1) >/dev/null || { echo "$(1) is missing; $(2)" >&2; exit 1; }

.PHONY: demo test lint compare benchmark check-install check-arm wheel install venv test-tools browser
.NOTPARALLEL:

demo: install
	"$(BIN)/bucketline" demo $(ARGS)

test: install test-tools browser
	$(call need,g++,on Debian run: sudo apt-get install g++)
	guest-policies/build --check
	guest-policies/build --test
	cd web-ui && npm run --silent check
ifdef ARGS
	cargo test $(CARGO_SELECTION) --no-run
	$(call pytest,selected) $(ARGS)
else
# The dashboard's findings come from timings, which another test would disturb. A build of the lowest priority does not.
	nice -n 19 cargo test $(CARGO_SELECTION) --no-run & $(call pytest,dashboard) tests/dashboard; status=$$?; wait; exit $$status
	$(call pytest,others) --numprocesses 2 --dist loadfile --ignore tests/dashboard
endif
	cargo test $(CARGO_SELECTION)

lint: test-tools
	cargo fmt --all --check
	guest-policies/build --lint
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"
	cd web-ui && npm run --silent lint
	cargo clippy $(CARGO_SELECTION) --all-targets -- -D warnings

# Whole training runs. They take minutes and download a model, so they are not part of `test`.
compare: install test-tools
	$(INSTALL) --group compare
	$(BENCHMARK) real_models
	$(BENCHMARK) reductions

benchmark: install test-tools
	$(INSTALL) --group compare
	"$(BIN)/bucketline" bench
	$(BENCHMARK) open_mpi
	$(BENCHMARK) growth
	$(BENCHMARK) growth --compressed
	$(BENCHMARK) growth --trials
	$(BENCHMARK) floors
	$(BENCHMARK) auto
	$(BENCHMARK) safeguards
	$(BENCHMARK) swaps
	$(BENCHMARK) dashboard
	$(BENCHMARK) page
	$(BENCHMARK) telemetry
	cargo bench --workspace --locked --bench codec_throughput --bench kernels
	$(BENCHMARK) between_hosts
	$(BENCHMARK) auto --rate 1gbit
	$(BENCHMARK) slow_link
	$(BENCHMARK) slow_link --rate 1gbit
	$(BENCHMARK) hsdp

check-install: install
	tests/check_install

check-arm:
	tests/check_arm $(ARGS)

# For other machines. maturin gives it the oldest manylinux tag that the symbols of this machine's glibc allow.
wheel: install
	rm -rf wheel && cp -r "$(CACHE)/wheel" wheel

install: venv
	$(call need,cargo,install Rust 1.95 or later with rustup)
	rm -rf "$(CACHE)/wheel"
	"$(BIN)/maturin" build --release --locked --auditwheel check --interpreter "$(BIN)/python" --out "$(CACHE)/wheel"
	$(INSTALL) --no-deps --reinstall "$(CACHE)"/wheel/*.whl

venv:
	$(call need,$(PYTHON),install Python 3.10 or later)
	@test -x "$(BIN)/uv" || { $(PYTHON) -m venv "$(VENV)" && "$(BIN)/pip" install --quiet uv; }
	$(INSTALL) --group build

test-tools: venv web-ui/node_modules/.package-lock.json
	$(INSTALL) --group test

web-ui/node_modules/.package-lock.json: web-ui/package-lock.json
	$(call need,npm,install Node 20.19 or later)
	cd web-ui && npm ci --silent

browser:
	@command -v chromium >/dev/null || test "$$(id -u)" != 0 || \
		{ apt-get update -qq && apt-get install -qq --no-install-recommends chromium; }
	$(call need,chromium,on Debian run: sudo apt-get install chromium)
