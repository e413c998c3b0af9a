"""Ownership, budgets, public prefixes, eviction and reasons: everything kvscope decides about a block.

Nothing here imports vLLM, does I/O or reads a clock. Blocks are ids and prompts are chains of salted hashes,
so the scheduler and `kvscope simulate` run the same code. Start reading at `scoped`.
"""
