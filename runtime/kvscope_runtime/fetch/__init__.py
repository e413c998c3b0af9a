"""Brings pinned content into a pod's store, and holds the clients that the operator's resolution shares.

This package runs in the kvscope image. Nothing in the engine imports it.
"""
