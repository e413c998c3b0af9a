"""Follows the bundle, and keeps the engine's adapters, public prefixes and cache policy equal to it."""
