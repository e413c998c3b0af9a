"""What runs in a serving pod. The engine side imports only what vLLM's own install brings."""
