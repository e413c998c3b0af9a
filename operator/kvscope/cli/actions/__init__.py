"""`kvscope rotate`, `reconcile` and `approve`."""
