"""`kvscope key`: API keys."""
