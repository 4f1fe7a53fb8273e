"""The command `pyg-sage`: arguments to `io` and `train` calls."""
