"""The bytes of the tiers: host memory, and the encrypted files of the disk tier. Nothing here imports vLLM.

The scheduler names files (`names`) and keeps the folder within its size (`shelves`). It gives `orders` to the
workers, each of which carries its own part of a block between `rows` and files (`porter`, `sealing`).
"""
