"""A trained model, its exact inference and its file."""
