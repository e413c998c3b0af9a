"""What the operator, the fetcher, the gate and the scheduler agree on."""
