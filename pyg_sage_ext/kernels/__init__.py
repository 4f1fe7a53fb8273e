"""Tensors in, tensors out: one module or package per backend, all following `interface`."""
