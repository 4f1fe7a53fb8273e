import gc
import resource
import sys

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import ranks, results, scale
from tests.train.helpers import changed, exit_codes, quick_fit, small_graph

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory"),
    pytest.mark.filterwarnings("ignore:The given NumPy array is not writable"),
]

HEADROOM = 256 * scale.MIB


def _with_little_room(folder, options):
    options = {"num_neighbors": [3, 3], "epochs": 1, "steps_per_epoch": 2, **options}
    data = small_graph(70_000)
    data.train_mask[1000:] = False
    warm = small_graph(x=torch.ones(240, 4096, dtype=torch.float16))
    quick_fit(warm, **options).predict(warm)  # Loads the kernels, which is not what is measured.
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.float16, (70_000, 4096))[::97, :8] = 1
    data.x = torch.from_numpy(np.load(folder / "x.npy", mmap_mode="r"))
    assert data.x.nbytes > 2 * HEADROOM

    cap = scale.private_memory() + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(MemoryError):  # So the cap does hold.
        np.load(folder / "x.npy")
    trained = quick_fit(data, scratch=folder, checkpoint=folder / "run", **options)
    assert trained.predict(data, scratch=folder).probabilities.shape == (70_000, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"standardize": False},
        pytest.param({"standardize": True, "inductive": True}, marks=pytest.mark.slow),
        pytest.param({"standardize": False, "variant": "maxpool"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mapped_feature_file_is_never_loaded_whole(tmp_path, options):
    pytest.importorskip("safetensors")
    assert exit_codes(_with_little_room, [tmp_path, options]) == [0]
    (tmp_path / "x.npy").unlink()


def _embed_with_little_room(folder):
    trained, data = quick_fit(small_graph(), hidden_channels=4096), small_graph(40_000)
    expected = trained.embed(data, [39_999, 5])
    cap = scale.private_memory() + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    z = trained.embed(data, scratch=folder)
    assert z.nbytes > 2 * HEADROOM
    torch.testing.assert_close(z[[39_999, 5]], expected)


def test_embeddings_larger_than_memory_go_to_disk(tmp_path):
    assert exit_codes(_embed_with_little_room, [tmp_path]) == [0]


@pytest.mark.parametrize("options", [{}, {"unsupervised": True, "epochs": 1}], ids=str)
def test_files_give_what_memory_gives_and_leave_nothing_behind(tmp_path, options):
    data = small_graph()
    np.save(tmp_path / "x.npy", data.x.numpy())
    mapped = changed(data, x=torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r")))
    folder = tmp_path / "scratch"
    on_disk = quick_fit(mapped, scratch=folder, **options).predict(mapped, scratch=folder)
    in_memory = quick_fit(data, **options).predict(data)
    assert torch.equal(on_disk.probabilities, in_memory.probabilities)
    assert list(folder.iterdir()) == []


def _two_thousand_steps():
    steps, sizes, objects = iter(range(1, 2001)), [], []

    def measure(*_):
        # The list of all objects takes megabytes itself, so it is not made between the two sizes.
        if (step := next(steps)) in (499, 2000):
            gc.collect()
            objects.append(len(gc.get_objects()))
        elif step in (500, 1999):
            sizes.append(scale.private_memory())

    register_optimizer_step_post_hook(measure)
    quick_fit(small_graph(), batch_size=8, steps_per_epoch=10, epochs=200, patience=0)
    # Keeping each batch's indices alone would add 30 MiB, and one object a step 1,500.
    assert sizes[1] - sizes[0] < 4 * scale.MIB
    assert objects[1] - objects[0] < 500


def test_memory_stays_flat_over_2000_steps():
    assert exit_codes(_two_thousand_steps, []) == [0]


@pytest.mark.slow
def test_the_scale_benchmark_runs(tmp_path):
    scale.main(["--quick", "--out", str(tmp_path / "scale.csv")])
    found = {row.contender: row.value for row in results.read(tmp_path / "scale.csv")}
    assert 0 < found["peak private memory"] <= found["cap on private memory"]
    assert found["accuracy on every node"] > 0.2 and found["ten times the nodes"] > 0


@pytest.mark.slow
def test_the_benchmark_of_ranks_runs(tmp_path):
    ranks.main(["--quick", "--out", str(tmp_path / "ranks.csv")])
    rows = results.read(tmp_path / "ranks.csv")
    assert {row.section for row in rows} == {"features", "edges", "cap"}
    sent = [row for row in rows if row.contender == "sent in a step"]
    assert [row.value > 0 for row in sent] == ["sharded" in row.case for row in sent]
