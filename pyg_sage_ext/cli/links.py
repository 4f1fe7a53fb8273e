"""What a link model writes: recommendations, and the scores of given pairs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_sage_ext.data.graph import AnyData, Graph, store_of
from pyg_sage_ext.data.nodes import ids_at
from pyg_sage_ext.io.results import Destination, write_recommendations, write_scores
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import View
from pyg_sage_ext.model.recommend import linker_of, pair_scores, recommended
from pyg_sage_ext.ops.blocks import ends


def write_best(
    out: Destination,
    scorer: Scorer,
    view: View,
    data: AnyData,
    graph: Graph,
    sources: Tensor,
    k: int,
) -> None:
    source_ids, target_ids = _ids(scorer, view, data)
    runs = recommended(scorer, view, graph, sources, k)
    chunks = ((_at(source_ids, run.sources), run.targets, run.scores) for run in runs)
    write_recommendations(out, chunks, target_ids)


def write_pairs(out: Destination, scorer: Scorer, view: View, data: AnyData, pairs: Tensor) -> None:
    source_ids, target_ids = _ids(scorer, view, data)
    runs = pair_scores(scorer, view, pairs)
    write_scores(out, ((_at(source_ids, a), _at(target_ids, b), found) for (a, b), found in runs))


def _ids(scorer: Scorer, view: View, data: AnyData) -> list[Sequence[Any]]:
    """Of all sources, and of all targets."""
    kinds = ends(linker_of(scorer.network).relation)
    return [ids_at(store_of(data, kind), view.topology.num_nodes[kind], None) for kind in kinds]


def _at(ids: Sequence[Any], nodes: Tensor) -> list[Any]:
    return [ids[node] for node in nodes.tolist()]
