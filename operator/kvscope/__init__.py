"""The kvscope operator, its API and its command line."""
