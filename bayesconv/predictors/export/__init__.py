"""Exports a predictor as a file that runs without this library, and checks that file."""
