"""`fit`: its settings, the one loop, checkpoints and data-parallel training."""
