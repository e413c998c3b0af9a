"""What every part of a plan reads and writes: the world, what is stored, verdicts and writes."""
