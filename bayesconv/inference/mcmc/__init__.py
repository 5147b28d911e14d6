"""Markov chain Monte Carlo: a log posterior, samplers, and the loop that runs them."""
