"""Faster ways to the same outputs, each taken only where it is known to hold."""
