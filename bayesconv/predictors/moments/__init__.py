"""A predictor that carries means and variances through a network in one pass."""
