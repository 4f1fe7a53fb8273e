"""The layers, the models, the stage runner, `to_minibatch` and the unsupervised loss."""
