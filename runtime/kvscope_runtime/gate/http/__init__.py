"""The two ports: the gate around vLLM's app, and the admin port."""
