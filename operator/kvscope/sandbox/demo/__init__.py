"""`kvscope demo`: eight scenes on a real API server, real vLLM and a real model."""
