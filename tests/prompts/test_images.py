"""How the reader finds and checks images, for a target that takes them."""

import base64
import hashlib
import json
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from helpers.vision import asking, data_uri, encoded, picture
from PIL import Image

from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, read_prompts, select_prompts
from draftsmith.prompts.images import image_files

PNG = encoded(picture(0))
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/my pictures").mkdir(parents=True)
    (tmp_path / "data/my pictures/é.png").write_bytes(PNG)
    (tmp_path / "outside.png").write_bytes(PNG)
    return tmp_path / "data"


def write(folder, *conversations):
    folder.mkdir(exist_ok=True)
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return str(path)


def images_in(folder, *conversations, **options):
    source = PromptSource(path=write(folder, *conversations), **options)
    return [file for prompt in read_prompts(source, with_images=True) for file in image_files(prompt.messages)]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "my pictures/é.png", "detail": "low"}},
        {"type": "image_url", "image_url": " ./my pictures/../my pictures/é.png\n"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64[:40]}\n{BASE64[40:].rstrip('=')}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"type": "image", "path": "my pictures/é.png"},
        {"type": "image", "image": "file://FOLDER/my%20pictures/%C3%A9.png"},
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_every_spelling_gives_the_same_image(folder, part, role):
    part = json.loads(json.dumps(part).replace("FOLDER", str(folder)))
    (file,) = images_in(folder, [*asking(text="Look."), {"role": role, "content": [part]}])
    assert file.sha256 == hashlib.sha256(PNG).hexdigest()
    assert file.load().tobytes() == picture(0).tobytes()


def test_an_image_is_turned_upright_and_put_on_white(folder):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    (folder / "photo.jpg").write_bytes(encoded(picture(0, (24, 16)), "JPEG", exif=exif))
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(folder / "clear.png")
    photo, clear = images_in(folder, asking("photo.jpg", "clear.png"))
    assert photo.load().size == (16, 24) and clear.load().getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gone.png", "is missing. There is no file 'gone.png'"),
        ("my pictures", "is missing"),
        ("pipe.png", "is missing"),
        ("a\0b", "is missing"),
        ("../outside.png", "lies outside"),
        ("OUTSIDE", "lies outside"),
        ("link.png", "lies outside"),
        ("cut.jpg", "is broken"),
        ("prompts.jsonl", "is broken"),
        ("data:image/png;base64,AAAA", "is broken"),
        ("data:image/png;base64,é", "is broken"),
    ],
)
def test_a_bad_image_names_its_row_or_is_skipped(folder, url, message):
    (folder / "cut.jpg").write_bytes(encoded(picture(0, (99, 99)), "JPEG")[:-200])
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    os.mkfifo(folder / "pipe.png")
    rows = asking("my pictures/é.png"), asking(url.replace("OUTSIDE", str(folder.parent / "outside.png")))
    with pytest.raises(DraftsmithError, match=f"prompts.jsonl:2: An image {message}"):
        images_in(folder, *rows)
    assert len(images_in(folder, *rows, skip_bad_rows=True)) == 1
    assert [prompt.messages for prompt in read_prompts(PromptSource(path=write(folder, *rows)))] == list(rows)


def test_a_row_cannot_pass_a_file_off_as_checked(folder):
    (file,) = images_in(folder, asking("my pictures/é.png"))
    part = {"type": "draftsmith_image", "location": str(folder.parent / "outside.png"), "sha256": file.sha256}
    with pytest.raises(DraftsmithError, match="reserved type"):
        images_in(folder, [{"role": "user", "content": [part]}])


def test_a_url_is_fetched_only_with_the_flag_and_only_once(folder):
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requested.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(DraftsmithError, match=r":1: An image is a URL. Pass --fetch-images"):
            images_in(folder, asking(f"{address}/outside.png"))
        assert not requested
        (file,) = images_in(folder, asking(f"{address}/outside.png"), fetch_images=True)
        with pytest.raises(DraftsmithError, match=r"cannot be downloaded.*404"):
            images_in(folder, asking(f"{address}/gone.png"), fetch_images=True)
        server.shutdown()
    assert file.read_bytes() == PNG and requested == ["/outside.png", "/gone.png"]


def test_an_image_is_known_by_its_content_and_not_by_its_name(tmp_path):
    def select(*names):
        sources = [
            PromptSource(path=write(tmp_path / name, asking("a.png"), asking(data_uri(picture(0))))) for name in names
        ]
        return select_prompts(sources, None, seed=0, with_images=True)

    for name, seed in (("first", 0), ("moved", 0), ("other", 1)):
        (tmp_path / name).mkdir()
        picture(seed).save(tmp_path / name / "a.png")
    assert [len(select("first")), len(select("first", "other"))] == [1, 2]
    assert select("first").digest == select("moved").digest != select("other").digest


def test_prompts_that_differ_in_a_tools_screenshot_are_no_duplicates(folder):
    rows = [[*asking(text="Click it."), {**asking(data_uri(picture(seed)))[0], "role": "tool"}] for seed in range(2)]
    assert len(select_prompts([PromptSource(path=write(folder, *rows))], None, seed=0, with_images=True)) == 2
