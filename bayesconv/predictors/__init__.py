"""What answers for an input, and how it is tiled, shared out and exported."""
