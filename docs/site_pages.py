"""MkDocs hooks for the pages that are not in docs/: the README, the examples and the reference."""

import ast
import re
from pathlib import Path
from runpy import run_path

from mkdocs.structure.files import File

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
    names = run_path(str(ROOT / "pyg_sage_ext" / "__init__.py"))["__all__"]
    parts = ["# Reference", "These are all the public names. Import them from `pyg_sage_ext`."]
    return "\n\n".join(parts + [f"::: pyg_sage_ext.{name}" for name in names])
