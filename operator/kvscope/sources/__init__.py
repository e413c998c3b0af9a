"""Resolves mutable aliases to pinned content."""
