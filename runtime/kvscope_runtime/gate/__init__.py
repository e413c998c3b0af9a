"""ASGI middleware: authenticate, scope, salt, explain."""
