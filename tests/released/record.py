"""What the first release gave and offered, as write_fixtures.py recorded it."""

import json
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).with_name("v1.tar.xz")
CPU = {"device": "cpu", "dtype": "float32", "threads": 1}

with tarfile.open(ARCHIVE) as archive:
    RECORD = json.load(archive.extractfile("./record.json"))
