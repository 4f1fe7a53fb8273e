"""Checked, differentiable functions over the kernels."""
