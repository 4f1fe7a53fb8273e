"""A pretend ``cuda:0`` for a machine without a GPU.

Run ``python -m pytest -p tests.pretend_cuda tests/cuda``.

Tensors stay in host memory, but their storage is marked, and ``.device`` reports the mark. So the
package takes its real CUDA branches, and these faults raise an error, as on a card or sooner:

- an operation or a Triton launch that mixes the host and the device;
- a wait for the device while a CUDA graph is being captured, or in torch's sync debug mode, also
  where it hides in the copy of a host scalar;
- two streams that use one buffer, with a write, and with nothing that orders them;
- the host's use of pinned memory, or its unpinning, while a copy or a kernel may still use it;
- two graphs of one memory pool that may run side by side;
- a replay that needs a buffer which has been freed;
- a collective that one rank replays while another is eager, or replays another capture.

A replay runs only what was recorded, on the recorded buffers and with the recorded host values. It
overwrites the results of the graphs that were captured after it in the same pool.
Speed, memory use, races in a kernel, the rest of NCCL and CUDA's autocast lists are not modelled.

Importing this package patches torch for the whole process, so it is never part of the default run.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

from tests.pretend_cuda import kernels, runtime, tensors

tensors.install()
runtime.install()
kernels.install()
