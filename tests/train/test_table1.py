import numpy as np
import torch

from benchmarks import results, table1
from tests.train.helpers import small_graph


def test_the_script_writes_our_scores_beside_the_papers(tmp_path):
    data, out = small_graph(), tmp_path / "table1.csv"
    (tmp_path / "ppi").mkdir()
    np.savez(
        tmp_path / "ppi" / "ppi.npz",
        x=data.x,
        edges=data.edge_index,
        y=torch.nn.functional.one_hot(data.y),
        split=data.val_mask + 2 * data.test_mask,
    )
    where = ["--dataset", "ppi", "--root", str(tmp_path), "--out", str(out)]
    table1.main([*where, "--variants", "gcn", "--steps", "2"])
    found = {(row.section, row.case, row.contender): row for row in results.read(out)}
    supervised, unsupervised = (f"ppi {un}supervised, steps_per_epoch=2" for un in ("", "un"))
    assert found[supervised, "gcn micro-F1", "paper"].value == 0.5
    assert found[supervised, "gcn micro-F1", "ours"].value > 0.5
    assert {(unsupervised, "gcn MRR", who) for who in ("ours", "untrained")} <= found.keys()
