"""Loaded at the start of the engine's Python, on request: makes vLLM fork its engine process.

On CPU vLLM insists on spawning, which imports everything a second time. That protects OpenMP's thread pool,
which does not exist with one thread.
"""

import multiprocessing

_fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _fork  # type: ignore[assignment]
