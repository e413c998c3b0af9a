"""Who is calling, what it may ask for, and the salt that it gets."""
