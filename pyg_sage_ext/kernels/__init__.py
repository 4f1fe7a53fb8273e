"""Tensors in, tensors out: one module or package per backend, all following `interface`."""

import os
import threading

# One caller at a time uses the CPU's threads, since Numba's workqueue layer aborts on two. Others
# run on their own thread. A forked child's pool has no threads, so there the lock is never free.
# It lies here because a fork may come before the Numba backend is loaded.
pool_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: pool_lock.acquire(blocking=False))
