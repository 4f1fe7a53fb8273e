"""Try the CUDA path on this machine's GPU: tests, repeatability, bandwidth, kernels and the step.

python benchmarks/gpu_check.py --out results
"""

import argparse
import os
import sys
import time
from pathlib import Path


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the results to a CSV there")
    parser.add_argument(
        "--sweep", action="store_true", help="instead, time variations of the launch table"
    )
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="run the same code at tiny sizes on the CPU, through Triton's interpreter",
    )
    options = parser.parse_args()

    # Torch and Triton read these once, so they are imported only now.
    os.environ["TRITON_INTERPRET"] = str(int(options.smoke))
    if options.smoke:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if not options.smoke and not torch.cuda.is_available():
        parser.exit(2, "Torch sees no CUDA device. Without one, try --smoke.\n")
    from benchmarks.gpu import checks, comparisons, kernels, sweep
    from benchmarks.gpu.trial import Trial

    parts = [checks.tests, checks.repeatability, kernels.measure]
    parts += [comparisons.step, comparisons.aggregation]
    name = "gpu" + "-sweep" * options.sweep + "-smoke" * options.smoke
    path = options.out / f"{name}.csv" if options.out else None
    return Trial(options.smoke, started).run([sweep.measure] if options.sweep else parts, path)


if __name__ == "__main__":
    if not __package__:  # run as a file, from a checkout that need not be installed
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(main())
