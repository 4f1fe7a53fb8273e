"""Records the fixtures of this folder. Run it with the release, not with today's code:

    git worktree add ../released 06a9ecd
    PYTHONPATH=../released python tests/released/record.py

Use the oldest supported Python, torch and PyG, since their pickles also open in newer versions.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import cases
import numpy as np
import torch

from pyg_sage_ext.cli.arguments import parser

HERE = Path(__file__).parent


def record(folder):
    """Writes the saved objects into `folder`, and returns the outputs that each must give."""
    outputs = {}

    def saved(value, name):
        torch.save(value, folder / f"{name}.pt")
        return torch.load(folder / f"{name}.pt", weights_only=False)

    for name in cases.RUNS:
        trained = cases.train(name)
        trained.save(folder / f"{name}.sage")
        outputs[f"trained_{name}"] = cases.use_trained(name, trained)
        if name in cases.PICKLED_RUNS:
            saved(trained, f"trained_{name}")
    for name in cases.RESUMED:
        cases.train(name, checkpoint=folder / f"checkpoint_{name}")
        with tempfile.TemporaryDirectory() as empty:  # The run in one part is the reference.
            outputs[f"resumed_{name}"] = cases.resume(name, empty)
    for name, build in cases.MODULES.items():
        torch.manual_seed(0)
        module = build()
        if not name.startswith("lazy"):
            saved(module.state_dict(), f"state_{name}")
        outputs[f"module_{name}"] = cases.use_module(name, saved(module, f"module_{name}"))
    for name, build in cases.LOADERS.items():
        outputs[f"loader_{name}"] = cases.use_loader(saved(build(), f"loader_{name}"))
    outputs["sampler"] = cases.use_sampler(saved(cases.sampler(), "sampler"))
    model = torch.load(folder / "module_pyg_mean.pt", weights_only=False)
    for name in cases.BATCHES:
        batch = saved(next(iter(cases.LOADERS[name]())), f"batch_{name}")
        outputs[f"batch_{name}"] = cases.use_batch(batch, model)
    return outputs


def write_json(name, table):
    """One entry on each line."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    write_json("signatures.json", cases.signatures())
    commands = cases.flags(parser()).items()
    write_json("flags.json", {f"{c} {f}": v for c, flags in commands for f, v in flags.items()})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        arrays = {
            f"{name}.{place}": tensor.detach().numpy()
            for name, tensors in record(folder).items()
            for place, tensor in enumerate(tensors)
        }
        np.savez(folder / "outputs.npz", **arrays)
        with zipfile.ZipFile(HERE / "saved.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(folder.rglob("*.*")):
                archive.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main()
