"""MkDocs hooks for the pages that are not in docs/: the README, the examples and the reference."""

import ast
import json
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import pyg_sage_ext
from pyg_sage_ext.io.keywords import meanings
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.train.settings import Settings

ROOT = Path(__file__).parents[1]

# Links are written for the repository. These are their targets on the site.
_LINKS = {
    r"docs/": "",
    r"(\.\./)?README\.md": "index.md",
    r"(\.\./)?CONTRIBUTING\.md": "contributing.md",
    r"(\.\./)?examples/(\w+)\.py": r"examples.md#\2py",
    r"(\.\./)?examples/?(?=\))": "examples.md",
    r"LICENSE": "LICENSE.txt",
}

# The reference: each name, with the members to show. The others only serve PyG or the package.
_SECTIONS = {
    "Your own model": {"to_minibatch": "", "to_blocks": "", "accelerate": ""},
    "Layers and the model": {
        "SAGEConv": "forward",
        "GCNSAGEConv": "",
        "MeanPoolSAGEConv": "",
        "MaxPoolSAGEConv": "",
        "LSTMSAGEConv": "",
        "GraphSAGE": "forward forward_batch inference",
    },
    "Loaders": {"NeighborLoader": "", "LinkNeighborLoader": "", "NeighborSampler": ""},
    "From tables to predictions": {
        "read_graph": "",
        "fit": "",
        "TrainedModel": "predict embed recommend bind features model save load",
    },
    "Other functions": {"aggregate": "", "unsupervised_loss": "", "use_backend": ""},
    "Objects that these return": {
        "ops.blocks.Block": "",
        "tasks.classification.Prediction": "labels",
        "tasks.regression.Estimate": "",
        "model.recommend.Recommendation": "",
        "model.standing.StandingGraph": "add predict embed recommend",
    },
}
_KEYWORDS = {"fit": Settings, "read_graph": Options}


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "contributing.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
        "LICENSE.txt": (ROOT / "LICENSE").read_text("utf-8"),
        "examples.md": _examples(),
        "reference.md": _reference(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    for link, target in _LINKS.items():
        markdown = re.sub(rf"\]\({link}", f"]({target}", markdown)
    return markdown


def _examples():
    parts = ["# Examples", "Each script makes its own data and runs in seconds."]
    for path in sorted(ROOT.glob("examples/*.py")):
        source = path.read_text("utf-8")
        parts += [
            f"## {path.name}",
            ast.get_docstring(ast.parse(source)),
            f"```python\n{source}```",
        ]
    return "\n\n".join(parts)


def _reference():
    listed = {name for names in _SECTIONS.values() for name in names}
    if missing := set(pyg_sage_ext.__all__) - listed:
        raise PluginError(f"Add {sorted(missing)} to _SECTIONS in {Path(__file__).name}.")
    parts = [
        "# API reference",
        "These are all the public names. Import them from `pyg_sage_ext`, whose subpackages are "
        "private. In a class that replaces one of PyG's, any further argument is keyword-only.",
    ]
    for title, names in _SECTIONS.items():
        parts.append(f"## {title}")
        for name, members in names.items():
            options = {
                "members": members.split() or False,
                "inherited_members": members.split(),
                "merge_init_into_class": "." not in name and name != "TrainedModel",
            }
            parts.append(f"::: pyg_sage_ext.{name}\n    options: {json.dumps(options)}")
            if name in _KEYWORDS:
                entries = meanings(_KEYWORDS[name]).items()
                parts.append(f"**Keywords of `{name}`:**")
                parts.append("\n".join(f"- `{keyword}`: {text}" for keyword, text in entries))
    return "\n\n".join(parts)
