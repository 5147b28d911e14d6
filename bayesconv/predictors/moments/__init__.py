"""A predictor that carries the means and variances of all activations through one pass.

`plan` turns a network into `nodes`, most with one of the `rules`. `readout` turns the last moments
into a few points for the likelihood.
"""
