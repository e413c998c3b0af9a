"""Checks the boundary of a live deployment from outside, as a caller sees it."""
