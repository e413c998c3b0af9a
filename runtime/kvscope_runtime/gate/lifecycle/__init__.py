"""A pod's way to Ready, and its way out."""
