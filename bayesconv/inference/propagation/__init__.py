"""Fits a predictor by moments to a network: its corrections and its readouts."""
