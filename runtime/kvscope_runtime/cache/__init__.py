"""Ownership, budgets, public blocks and eviction, without I/O."""
