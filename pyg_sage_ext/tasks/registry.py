"""The tasks by the name that `fit` takes, and their heads by the name in a model file."""

from pyg_sage_ext.graph.graph import AnyData, Graph
from pyg_sage_ext.graph.labels import labelled_types
from pyg_sage_ext.tasks.classification import Classification, Classifier
from pyg_sage_ext.tasks.link import Link, Linker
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


def make_task(name: str, data: AnyData, settings: TaskSettings) -> Task:
    """An unsupervised run learns from walks, and the named task only scores its embeddings."""
    graph = Graph.of(data)
    if not settings.unsupervised:
        return TASKS[name](data, graph, settings)
    probed = TASKS[name](data, graph, settings) if labelled_types(data, graph) else None
    assert probed is None or isinstance(probed, NodeTask)
    return Walks(data, graph, settings, probed)
