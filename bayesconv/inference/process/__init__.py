"""A Gaussian process on fixed features: the features, the closed form, and its settings."""
