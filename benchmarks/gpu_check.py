"""Try the CUDA path on this machine's GPU: replayed steps, tests, kernels and the peers.

python benchmarks/gpu_check.py --out results
"""

import argparse
import os
import re
import sys
import time
from pathlib import Path


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the results to a CSV there")
    parser.add_argument(
        "--only",
        type=re.compile,
        metavar="REGEX",
        help="run the checks whose names match, and keep the others' rows in the CSV",
    )
    parser.add_argument(
        "--sweep", action="store_true", help="instead, time variations of the launch table"
    )
    parser.add_argument(
        "--smoke", action="store_true", help="run the same code at tiny sizes, without a GPU"
    )
    options = parser.parse_args()

    # Torch and Triton read these once, so they are imported only now.
    os.environ["TRITON_INTERPRET"] = str(int(options.smoke))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that CUDA still works after a fork
    if options.smoke:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if not options.smoke and not torch.cuda.is_available():
        parser.exit(2, "Torch sees no CUDA device. Without one, try --smoke.\n")
    from benchmarks.gpu import plan, runner

    checks = plan.SWEEP if options.sweep else plan.CHECKS
    chosen = [check for check in checks if not options.only or options.only.search(check.name)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(check.name for check in checks)}")
    name = "gpu" + "-sweep" * options.sweep + "-smoke" * options.smoke
    path = options.out / f"{name}.csv" if options.out else None
    return runner.run(chosen, options.smoke, started, path, keep_rows=bool(options.only))


if __name__ == "__main__":
    if not __package__:  # run as a file, from a checkout that need not be installed
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(main())
