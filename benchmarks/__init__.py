"""Benchmarks beside PyG and its add-ons. Run ``python -m benchmarks --help``."""

from pathlib import Path

ROOT = Path(__file__).parents[1]  # the checkout; a child process finds this package from there
