"""Brings pinned content into a pod's store, and holds the clients that the operator's resolution shares.

`fetcher` follows the plan and starts a `worker` for each artifact; `store` stages and publishes it;
`transfer` copies and verifies each file from a `reader` (`hub`, `registry`, `bucket` or `claim`).

This package runs in the kvscope image. Nothing in the engine imports it.
"""
