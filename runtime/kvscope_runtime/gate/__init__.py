"""The gate: authenticate, scope, salt and explain each request. Plain ASGI, with no import of vLLM.

Three things run side by side, and meet in `pod.Pod`:

- `watcher` and `admin` are threads, since vLLM blocks the event loop while it loads a model;
- `middleware` serves each request, on the event loop;
- `steward` keeps the engine's adapters, public prefixes and cache policy equal to the bundle.
"""
