"""What all of vLLM's processes share: the releases, the hooks and the wire. Imports without vLLM."""
