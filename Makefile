# Needs only Python 3.11 or later. uv is fetched into .tools/ if the machine has none.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.tools/bin/uv)

.PHONY: demo test lint generate

demo: | $(UV)
	$(UV) run kvscope demo $(ARGS)

test: | $(UV)
	$(UV) run pytest -n 2 --dist loadgroup $(ARGS)

lint: | $(UV)
	$(UV) run ruff check .
	$(UV) run ruff format --check .
	$(UV) run mypy
	$(UV) run lint-imports

generate: | $(UV)
	$(UV) run python -m kvscope.api.generate
	$(UV) run python -m manifests.generate

.tools/bin/uv:
	$(PYTHON) .ci/fetch_uv.py $@
