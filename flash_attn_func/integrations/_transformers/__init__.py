"""What transformers calls: an attention function, and a mask function that feeds it."""
