"""How fast this machine copies memory and multiplies matrices. Each is measured once."""

import functools

import torch

from benchmarks.products import Product, engines
from benchmarks.timing import measure


@functools.cache
def bandwidth(quick: bool) -> float:
    """Bytes read plus bytes written per second, in the best copy between two touched buffers."""
    source = torch.ones(1 << (16 if quick else 26))
    target = source.clone()
    times = measure({"copy": lambda: target.copy_(source)}, 0.01 if quick else 0.5)
    return 2 * source.nbytes / min(times["copy"]) * 1e3


@functools.cache
def matrix_rate(quick: bool) -> float:
    """Float32 operations per second, in the best engine's best large product."""
    product = Product(64, 64, 64) if quick else Product(8192, 1024, 1024)
    times = measure(engines(product), 0.01 if quick else 1)
    return product.flops / min(map(min, times.values())) * 1e3
