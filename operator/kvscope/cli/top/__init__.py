"""`kvscope top`: reuse and occupancy, live."""
