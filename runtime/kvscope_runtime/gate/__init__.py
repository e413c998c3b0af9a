"""The gate: authenticate, scope, salt and explain each request. Plain ASGI, with no import of vLLM.

Three things run side by side, and meet in `state.PodState`:

- `sync.watcher` and `http.admin` are threads, since vLLM blocks the event loop while it loads a model;
- `http.middleware` takes each request through `access`, `binding` and `reply`;
- `sync.steward` keeps the engine's adapters, public prefixes and cache policy equal to the bundle.
"""
