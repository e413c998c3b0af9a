"""Downloads and verifies pinned revisions."""
