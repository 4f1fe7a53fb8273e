"""Fitting, exact inference, scores, the model file and data-parallel training."""
