"""A predictor made of predictors: its weights, its runner, and the mixing of their `held_out`."""
