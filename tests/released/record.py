"""Records what a release saves, and the outputs that each saved thing must give from then on.

Run it with the release, not with today's code, and name the archive after its format version:

    git worktree add ../released b24119a
    PYTHONPATH=../released python tests/released/record.py tests/released/version2.zip

Use the oldest supported Python, torch and PyG, since their pickles also open in newer versions.
"""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import cases
import numpy as np
import tables
import torch

import pyg_sage_ext as ext


def record(folder):
    """Writes the saved objects into `folder`, and returns the outputs that each must give."""
    outputs = {}

    def saved(value, name):
        torch.save(value, folder / f"{name}.pt")
        return torch.load(folder / f"{name}.pt", weights_only=False)

    for runs in (cases, tables):
        for name in runs.RUNS:
            trained = runs.train(name)
            trained.save(folder / f"{name}.sage")
            outputs[f"trained_{name}"] = runs.use_trained(name, trained)
            if name in runs.PICKLED_RUNS:
                saved(trained, f"trained_{name}")
                saved(trained.model, f"model_{name}")
        for name in runs.RESUMED:
            runs.train(name, checkpoint=folder / f"checkpoint_{name}")
            with tempfile.TemporaryDirectory() as empty:  # The run in one part is the reference.
                outputs[f"resumed_{name}"] = runs.resume(name, empty)
    for name in tables.RUNS:
        outputs[f"command_{name}"] = tables.use_command(name, folder / f"{name}.sage")
    for name, build in cases.MODULES.items():
        torch.manual_seed(0)
        module = build()
        if not name.startswith("lazy"):
            saved(module.state_dict(), f"state_{name}")
        outputs[f"module_{name}"] = cases.use_module(name, saved(module, f"module_{name}"))
    model = torch.load(folder / "module_pyg_mean.pt", weights_only=False)
    for name, loader in cases.BATCHES.items():
        batch = saved(next(iter(loader())), f"batch_{name}")
        outputs[f"batch_{name}"] = cases.use_batch(batch, model)
    fast = ext.to_minibatch(model)
    cases.use_wrapped(fast)  # A wrapper that has run also holds the report of its last call.
    outputs["wrapped"] = cases.use_wrapped(saved(fast, "wrapped"))
    return outputs


def main(out):
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryDirectory() as files:
        folder = Path(temporary)
        os.chdir(files)
        tables.write_files()
        arrays = {
            f"{name}.{place}": tensor.detach().numpy()
            for name, tensors in record(folder).items()
            for place, tensor in enumerate(tensors)
        }
        np.savez(folder / "outputs.npz", **arrays)
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(folder.rglob("*.*")):
                archive.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
