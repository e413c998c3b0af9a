"""The user's cluster, as every command reaches it."""
