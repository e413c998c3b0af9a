# Needs only Python 3.11 or later. uv is fetched into .tools/ if the machine has none.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.tools/bin/uv)
PINS := manifests/constraints.txt
# `uv run` ignores constraints, so `install` fills .venv and the rest only use it.
RUN := $(UV) run --no-sync
FLOORS := .tools/floors

.PHONY: install demo test test-quick test-requests test-speculation test-groups test-router test-ranks test-tiers test-layouts test-docs test-gpu test-floors review-vllm lint generate release pins

install: | $(UV)
	@test -x .venv/bin/python || $(UV) venv --quiet .venv
	$(UV) pip install --quiet --python .venv --exact --editable . --group dev -c $(PINS) -b $(PINS)

demo: install
	$(RUN) kvscope demo $(ARGS)

test: install
	$(RUN) pytest -n 2 --dist loadgroup $(ARGS)

# Needs no engine, cluster, registry or object store.
test-quick: install
	$(RUN) pytest -n 2 tests/unit $(addprefix --ignore tests/unit/sources/,test_oci.py test_oci_packed.py test_s3.py) $(ARGS)

# Odd combinations of request fields against a live engine. A failure names its seeds.
test-requests: install
	KVSCOPE_TEST_SEED=$(or $(SEED),$$(date +%s)) KVSCOPE_TEST_REQUESTS=$(or $(REQUESTS),20000) \
		$(RUN) pytest tests/engine/gate/test_any_request.py $(ARGS)

# Every speculative method on a live engine; `make test` has only a draft model.
test-speculation: install
	KVSCOPE_TEST_SPECULATION=1 $(RUN) pytest tests/engine/gate/test_speculation.py $(ARGS)

# Engines over two pods: verify, a killed and an evicted worker pod, a scale-down and a roll.
test-groups: install
	KVSCOPE_TEST_GROUPS=1 $(RUN) pytest tests/e2e/test_groups.py $(ARGS)

# Two data-parallel ranks, in one pod and in two, with and without experts; and tiers on each shape.
RANK_TESTS := $(addprefix tests/engine/,test_ranks.py test_experts.py test_tiered_shapes.py) tests/e2e/test_ranks.py
test-ranks: install
	KVSCOPE_TEST_RANKS=1 $(RUN) pytest $(or $(ARGS),$(RANK_TESTS))

# Two live pods behind the router: verify, rolls, a scale-down and TLS.
test-router: install
	KVSCOPE_TEST_ROUTER=1 $(RUN) pytest tests/router tests/e2e/test_router.py $(ARGS)

# Tiers on a cluster: a replaced pod and a second replica start warm from a claim, and a scratch volume passes verify.
test-tiers: install
	KVSCOPE_TEST_TIERS=1 $(RUN) pytest tests/e2e/test_tiers.py $(ARGS)

# The scheduler's property test over every layout, speculative method and scheduler, on the oldest and newest vLLM.
test-layouts: install
	KVSCOPE_FUZZ_MATRIX=1 KVSCOPE_FUZZ_EXAMPLES=120 $(RUN) pytest -n 2 tests/engine/test_inside.py -k scheduler_fuzz $(ARGS)

# Every command of the install, quickstart and sandbox pages, from a fresh copy. It downloads a 0.7 GB model.
test-docs: install
	env -u MAKEFLAGS -u ARGS KVSCOPE_TEST_DOCS=1 $(RUN) pytest tests/docs $(ARGS)

# The engine's tests against the CUDA build of vLLM that VLLM_PYTHON already has.
VLLM_PYTHON ?= $(PYTHON)
test-gpu: install
	@$(VLLM_PYTHON) -c "import vllm, torch; assert torch.cuda.is_available()" 2>/dev/null \
		|| { echo "$(VLLM_PYTHON) has no vLLM that sees a GPU; set VLLM_PYTHON to one that does" >&2; exit 2; }
	KVSCOPE_TEST_PYTHON=$$(command -v $(VLLM_PYTHON)) $(RUN) pytest $(or $(ARGS),tests/engine)

# Prints what a release of vLLM has that kvscope's tables lack. If that is nothing, it runs the tests on it.
review-vllm: export KVSCOPE_TEST_WITH = $(WITH)
review-vllm: install
	@test -n "$(VLLM)" || { echo "name a release: make review-vllm VLLM=0.36.0" >&2; exit 2; }
	$(RUN) python -m tests.support.inside $(VLLM) -m tests.engine.review
	$(RUN) python -m tests.support.inside $(VLLM) -m pytest -q tests/engine/inside $(ARGS)

# Runs the oldest versions that pyproject.toml allows, on the oldest Python, for which they have wheels.
# mypy finds what tests miss, such as a setting that an older library silently ignores.
test-floors: | $(UV)
	$(UV) venv --quiet --clear --python 3.11 $(FLOORS)
	$(UV) pip install --quiet --python $(FLOORS) --resolution lowest-direct -r pyproject.toml -e . --group dev
	$(FLOORS)/bin/python .ci/check_floors.py
	$(FLOORS)/bin/mypy --cache-dir $(FLOORS)/mypy
	$(FLOORS)/bin/pytest $(or $(ARGS),tests/unit tests/cluster/test_revocation.py)

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

generate: install
	$(RUN) python -m kvscope.api.generate
	$(RUN) python -m manifests.generate

# The wheel, image, chart, install.yaml and SBOM, in dist/. It needs buildah, and publishes nothing.
OUT ?= dist
release: install
	$(RUN) python -m manifests.release --image="$$IMAGE" --tag="$$TAG" --out="$(OUT)"

# Moves every pin to the newest version allowed. ARGS="-P NAME" moves one, and ARGS=-q only what must move.
pins: | $(UV)
	$(UV) pip compile pyproject.toml --group dev --group build --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make pins" --output-file $(PINS) $(or $(ARGS),--upgrade)

.tools/bin/uv:
	$(PYTHON) .ci/fetch_uv.py $@
