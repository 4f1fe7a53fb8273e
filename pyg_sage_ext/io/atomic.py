"""Writing a file so that a crash or a full disk leaves the earlier one whole."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write, which becomes ``path`` if the block ends without error.

    The temporary file lies in the same folder and has the same ending, so writers that choose a
    format by name work on it.
    """
    if _is_device(Path(path)):
        with naming(path):
            yield Path(path)
        return
    target = Path(path).resolve()  # A link stays a link.
    temporary = _create_beside(target)
    try:
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        with naming(path):
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
        temporary.chmod(mode)  # Some writers put a private file of their own in its place.
        temporary.replace(target)
        _sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def naming(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Puts `path` in an error such as a full disk's, which does not say where it happened."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None and path is not None:
            error.filename = os.fspath(path)
        raise


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises now the ``OSError`` that ``replacing(path)`` would raise after the work is done."""
    if not _is_device(Path(path)):
        _create_beside(Path(path).resolve()).unlink()


def _is_device(path: Path) -> bool:
    """Whether ``path`` is a pipe or a device, which is written to but never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _create_beside(target: Path) -> Path:
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {target}: it is a folder. Give a file name.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    if target.exists() and not target.stat().st_mode & 0o222:  # A rename would not ask.
        raise PermissionError(f"Will not write {target}: it is read-only. Choose another name.")
    temporary = target.with_name(f".{secrets.token_hex(6)}.{target.name[-50:]}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"Cannot write {target}: {error.strerror}.") from error
    return temporary


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut. Windows cannot open a folder, and has no need to."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
