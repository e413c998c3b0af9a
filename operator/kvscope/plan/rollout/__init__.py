"""What runs: the identity, versions, pods and the objects around them."""
