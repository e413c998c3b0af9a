"""Runs in each of vLLM's worker processes."""
