"""Runs in vLLM's API server process, beside the gate."""
