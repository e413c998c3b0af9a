"""The operator's I/O: gather, apply and report around the pure `plan`."""
