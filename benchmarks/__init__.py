"""Benchmarks beside PyG and its add-ons. Run ``python -m benchmarks --help``."""
