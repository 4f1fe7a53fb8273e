"""The tasks by the name that `fit` takes, and their heads by the name in a model file."""

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.split import with_node_times
from pyg_sage_ext.tasks.classification import Classification, Classifier
from pyg_sage_ext.tasks.link import Link
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.regression import Regression, Regressor
from pyg_sage_ext.tasks.task import Head, Task, TaskSettings
from pyg_sage_ext.tasks.walks import Walks

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "link": Link,
}
HEADS: dict[str, type[Head]] = {head.kind: head for head in (Head, Classifier, Regressor, Linker)}


def make_task(name: str, graph: Graph, examples: Examples | None, settings: TaskSettings) -> Task:
    """An unsupervised run learns from walks, and the named task only scores its embeddings."""
    if examples is not None and examples.time is None and examples.nodes.dim() == 1:
        graph = with_node_times(graph, examples.node_type, settings.split_by)
    if not settings.unsupervised:
        return TASKS[name](graph, examples, settings)
    labelled = examples is not None and examples.target is not None
    probed = TASKS[name](graph, examples, settings) if labelled else None
    assert probed is None or isinstance(probed, NodeTask)
    return Walks(graph, examples, settings, probed)
