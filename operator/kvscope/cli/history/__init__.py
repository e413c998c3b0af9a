"""`kvscope history`: each version, and why it rolled."""
