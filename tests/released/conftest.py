import tarfile

import pytest
from released.record import ARCHIVE


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A fresh copy of what the first release stored, as the working folder."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
