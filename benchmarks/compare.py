"""Time our own rows with this checkout's package and another's, to see whether a change cost speed.

Each package runs in a process of its own, with the heap kept, and the two take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.sections import HEAP_KEPT

SECTIONS = ("aggregation", "layer", "lstm", "sampler", "step", "sparse", "inference")
_TURNS = 4

# The package comes from the checkout in question, and the benchmarks always from this one.
_START = """
import json, sys
sys.path.insert(0, sys.argv[1])
import pyg_sage_ext
sys.path[0] = sys.argv[2]
from benchmarks.turns import serve
serve(**json.loads(sys.argv[3]))
"""


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", type=Path, metavar="CHECKOUT")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regex on case names")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the times mean nothing")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the number of turns")
    options = parser.parse_args(arguments)
    if not (options.other / "pyg_sage_ext").is_dir():
        parser.error(f"{options.other} has no folder pyg_sage_ext")

    job = json.dumps({"sections": options.sections, "only": options.only, "quick": options.quick})
    with ExitStack() as stack:
        pair = [stack.enter_context(_start(path, job)) for path in (options.other.resolve(), ROOT)]
        print("other, ms   this, ms  this/other")
        while (cases := [_answer(process) for process in pair])[0]:
            times: list[list[float]] = [[], []]
            for turn in range(max(1, round(_TURNS * options.effort))):
                for side in (0, 1) if turn % 2 else (1, 0):
                    print("time", file=pair[side].stdin, flush=True)
                    times[side] += _answer(pair[side])
            other, this = map(statistics.median, times)
            print(f"{other:9.4g}  {this:9.4g}  {this / other:10.2f}  {cases[0]}", flush=True)
            for process in pair:
                print("next", file=process.stdin, flush=True)


def _start(checkout: Path, job: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", _START, str(checkout), str(ROOT), job],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | HEAP_KEPT,
    )


def _answer(process: subprocess.Popen) -> Any:
    line = process.stdout.readline()
    if not line:
        sys.exit("One of the two processes failed. Its error is above.")
    return json.loads(line)


if __name__ == "__main__":
    main()
