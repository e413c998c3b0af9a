"""What the gate does with a prompt's parts: rewrites them on request, and says which broke a prefix."""
