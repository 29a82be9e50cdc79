import json
import logging

import pytest

from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, read_prompts


class Files:
    """Tests save text, bytes or a list of JSON rows as a prompt file here, and read it back."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def read(self, name, content, **settings):
        return list(read_prompts(PromptSource(path=self.save(name, content), **settings)))

    def texts(self, name, content, **settings):
        return [[message["content"] for message in each.messages] for each in self.read(name, content, **settings)]

    def refusal(self, name, content, **settings):
        with pytest.raises(DraftsmithError) as raised:
            self.read(name, content, **settings)
        return str(raised.value).replace(f"{self.folder}/", "")


@pytest.fixture
def files(tmp_path, caplog):
    caplog.set_level(logging.INFO, "draftsmith")
    return Files(tmp_path)
