"""What a plan reports, for each kind."""
