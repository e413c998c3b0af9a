"""What is served: pinned sources, adapter revisions and public prefixes."""
