"""One file for each task, which owns its head, loss, metrics, baselines and predictions."""
