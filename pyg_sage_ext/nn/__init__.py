"""The layers, the model and the unsupervised loss."""
