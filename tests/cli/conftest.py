from types import SimpleNamespace

import pytest

from pyg_sage_ext.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capfd.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run
