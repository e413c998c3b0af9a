"""The design's rules as pure functions from a namespace's objects to what should exist."""
