"""The container of model files and checkpoints: safetensors, with a JSON header and a checksum."""

import hashlib
import json
import os
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.io.atomic import replacing

VERSION = 3


def write_archive(
    path: str | os.PathLike[str], kind: str, header: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Replaces `path` atomically. `kind` says what the file is, such as "model"."""
    from safetensors.torch import save

    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    text = json.dumps(header, allow_nan=False)
    metadata = {
        "format": f"pyg-sage {kind}",
        "version": str(VERSION),
        "header": text,
        "sha256": _checksum(text, tensors),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def read_archive(
    path: str | os.PathLike[str], kind: str
) -> tuple[int, dict[str, Any], dict[str, Tensor]]:
    """The file's version, header and tensors, or a ValueError that says why not."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # Python's errors name the file and the cause; safetensors' do not.
    check_fits(os.path.getsize(path), f"Loading {path}", "Use a larger machine.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, kind, metadata)
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a pyg-sage {kind} ({error}).") from error
    text = metadata.get("header", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match. Use another copy.")
    return int(metadata["version"]), json.loads(text), tensors


def packed(tree: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`tree` for the header. Its tensors and lists of names go into `tensors`, under their path:
    the header has a size limit that the ids of a large graph would exceed."""
    if isinstance(tree, Tensor):
        tensors[path] = tree.clone()  # safetensors refuses tensors that share memory
        return {"$tensor": path}
    if isinstance(tree, list) and tree and all(isinstance(item, str) for item in tree):
        text = bytearray(json.dumps(tree).encode())
        tensors[path] = torch.frombuffer(text, dtype=torch.uint8)
        return {"$names": path}
    if isinstance(tree, list):
        return [packed(item, f"{path}/{place}", tensors) for place, item in enumerate(tree)]
    if isinstance(tree, dict):
        return {key: packed(item, f"{path}/{key}", tensors) for key, item in tree.items()}
    return tree


def unpacked(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """Undoes `packed`, and takes what it used out of `tensors`."""
    if isinstance(tree, list):
        return [unpacked(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.keys() == {"$tensor"}:
        return tensors.pop(tree["$tensor"])
    if tree.keys() == {"$names"}:
        return json.loads(tensors.pop(tree["$names"]).numpy().tobytes())
    return {key: unpacked(item, tensors) for key, item in tree.items()}


def _check_format(path: str | os.PathLike[str], kind: str, metadata: dict[str, str]) -> None:
    found, version = metadata.get("format", ""), metadata.get("version", "")
    if found != f"pyg-sage {kind}":
        found = found if found.startswith("pyg-sage ") else "safetensors file from elsewhere"
        raise ValueError(f"{path} is not a pyg-sage {kind}, but a {found}.")
    if version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version!r}, but this release reads 1 to {VERSION}. "
            "If a newer release wrote it, upgrade pyg_sage_ext."
        )


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        if value.numel():  # An empty one may have a stride that cannot be viewed as bytes.
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
