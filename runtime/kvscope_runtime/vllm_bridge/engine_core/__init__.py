"""Runs in vLLM's engine core process, under its scheduler."""
