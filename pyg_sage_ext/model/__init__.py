"""A trained model, its exact inference, its file and the standing graph."""
