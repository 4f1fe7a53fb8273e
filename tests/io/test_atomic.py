import os
from pathlib import Path

import pytest

from pyg_sage_ext.io.atomic import check_writable, replacing


def test_the_earlier_file_is_whole_until_the_new_one_is():
    path = Path("out.csv")
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    with replacing(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir() == ["out.csv"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_stays_a_link_and_a_private_file_stays_private():
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    with replacing("link") as temporary:
        temporary.write_text("new")
    assert Path("link").is_symlink()
    assert (Path("real").read_text(), Path("real").stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("path, message", [(".", "it is a folder"), ("no/out", "no folder")])
def test_an_unwritable_path_is_refused_with_its_cause(path, message):
    with pytest.raises(OSError, match=message):
        check_writable(path)


def test_a_read_only_file_is_not_replaced():
    Path("kept").touch(0o444)
    with pytest.raises(PermissionError, match="kept: it is read-only"), replacing("kept"):
        pass


def test_checking_a_path_leaves_nothing_behind():
    check_writable("out.csv")
    assert os.listdir() == []
