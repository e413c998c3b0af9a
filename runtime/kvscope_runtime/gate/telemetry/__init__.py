"""What a pod says of its work: `Cache-Status`, records and metrics, and nothing of a prompt."""
