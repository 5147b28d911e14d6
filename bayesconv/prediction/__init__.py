"""The `Prediction`: what a set of draws says of each example, and its summaries."""
