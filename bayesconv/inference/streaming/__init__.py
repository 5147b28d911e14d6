"""Reads data that does not fit the memory: datasets, memory maps, and patches of large volumes."""
