"""What the flags ask of a model that predicts as of a time, or predicts edges."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.split import check_existing
from pyg_sage_ext.io.lists import Asked, read_dated_nodes, read_edges
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.write import Keys
from pyg_sage_ext.model.as_of import asked_nodes, asked_pairs, times_of
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.ops.blocks import NodeType, ends


def request(
    arguments: Namespace, graph: Graph, network: Network, node_type: NodeType, options: Options
) -> tuple[Examples, Sequence[Any]]:
    """The examples in the order asked, and the columns that name them in the result."""
    schema, at = network.schema, arguments.at
    pairs = schema.pairs if arguments.command == "predict" else None
    if pairs and arguments.nodes:
        raise ValueError("The model predicts edges, not nodes. List them with --pairs.")
    tables = [schema.read_options, *schema.read_options.get("tables", {}).values()]
    names = [each["label_time"] for each in tables if "label_time" in each]
    if schema.pairs:
        names = [graph.edges[schema.pairs.relation].summary.get("time_column", "time")]
    names = [*names, "time"] if schema.timing and schema.timing.has_times else []
    if pairs and arguments.pairs:
        encoder = (schema.edge_encoders or {}).get(pairs.relation)
        features = list(encoder.kinds) if encoder else []
        asked = read_edges(arguments.pairs, graph, pairs.relation, options, names, features)
    elif arguments.nodes:
        asked = read_dated_nodes(arguments.nodes, node_type, graph.nodes[node_type], options, names)
    else:
        found = (
            asked_pairs(graph, pairs, None, at)
            if pairs
            else asked_nodes(graph, node_type, None, at)
        )
        asked, at = Asked(found, None), None
    examples, times = asked
    if at is not None:
        if times is not None:
            raise ValueError("The file has a time for each row, so --at is one too many. Drop it.")
        examples = replace(examples, time=times_of(at, len(examples)))
    check_existing(examples, graph)
    if pairs:
        sides = zip(("source", "target"), ends(pairs.relation), examples.nodes.T, strict=True)
        keys = {key: graph.nodes[name].ids_at(nodes) for key, name, nodes in sides}
        if not arguments.pairs and examples.time is not None:  # It tells a pair's events apart.
            keys["time"] = [int(t) if t.is_integer() else t for t in examples.time.tolist()]
        return examples, Keys(keys)
    ids = graph.nodes[node_type].ids_at(examples.nodes)
    return examples, ids if times is None else Keys({"id": ids, "time": times.tolist()})
