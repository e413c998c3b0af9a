"""A real control plane and a small node as local processes, for trying and testing."""
