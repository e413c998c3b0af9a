"""One module per command; each offers `register(app)` and imports its work lazily."""
