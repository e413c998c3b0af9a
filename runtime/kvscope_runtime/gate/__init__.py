"""The gate: authenticate, scope, salt and explain each request. Plain ASGI, with no import of vLLM.

Three things run side by side, and meet in `pod.Pod`:

- `watcher` and `admin` are threads, since vLLM blocks the event loop while it loads a model;
- `middleware` takes each request through `auth`, `policy`, `routes`, `binding` and `reply`;
- `steward` keeps the engine's adapters, public prefixes and cache policy equal to the bundle.
"""
