"""The kvscope command line."""
