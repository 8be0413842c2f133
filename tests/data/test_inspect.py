import base64
import io
import json
from html.parser import HTMLParser

import pytest
from PIL import Image
from support.datafiles import delimited, encode, png, write, write_images

SCRIPT = "<script>alert(1)<"


@pytest.fixture
def manifest(tmp_path):
    rows = [
        ["a.png", "=1+1", "p1", "train"],
        ['"><b>.png', SCRIPT, "p1", "train"],
        ["copy.png", "=1+1", "p2", "train"],
        ["grey.png", SCRIPT, "p3", "train"],
        ["<i>\x1b[2J.png", SCRIPT, "p3", "train"],
        ["leak.png", SCRIPT, "P1", "test"],
    ]
    write_images(tmp_path, "a.png", '"><b>.png')
    write(tmp_path / "copy.png", png(0))
    write(tmp_path / "leak.png", png(1))
    write(tmp_path / "grey.png", encode(Image.new("L", (9, 9))))
    return write(tmp_path / "m.csv", delimited([["path", "label", "Patient ID", "split"], *rows]))


def test_json_tells_what_training_will_see(cli, manifest, tmp_path):
    outcome = cli("inspect", manifest, "--json", "--unit", "patient_id")
    summary = json.loads(outcome.out)
    assert outcome.status == 0
    assert (summary["images"], summary["classes"]) == (4, {SCRIPT: 2, "=1+1": 2})
    assert summary["skipped"] == [
        {"path": str(tmp_path / "<i>\x1b[2J.png"), "reason": "the file is missing: check its path"}
    ]
    assert summary["splits"]["test"] == {"images": 1, "units": 1, "classes": {SCRIPT: 1, "=1+1": 0}}
    assert (summary["units"], summary["images_per_unit"]) == (3, {"1": 2, "2": 1})
    assert (summary["sizes"], summary["modes"]) == ({"6x4": 3, "9x9": 1}, {"RGB": 3, "L": 1})
    assert summary["duplicates"] == [[str(tmp_path / "a.png"), str(tmp_path / "copy.png")]]
    assert summary["test_images_in_train"] == [str(tmp_path / "leak.png")]
    assert summary["units_in_both"] == ["P1"]


def test_text_warns_of_an_unused_patient_column_and_sends_the_terminal_no_orders(cli, manifest):
    outcome = cli("inspect", manifest)
    assert outcome.status == 0 and "--unit 'Patient ID'" in outcome.err
    assert ["2", "1", SCRIPT] in [line.split() for line in outcome.out.splitlines()]
    assert "\x1b" not in outcome.out and "\\x1b[2J.png" in outcome.out


def test_it_succeeds_even_if_no_image_can_be_used(cli, tmp_path):
    outcome = cli("inspect", write(tmp_path / "cat/a.png", b"").parents[1], "--json")
    assert outcome.status == 0 and json.loads(outcome.out)["images"] == 0
    assert "the file is empty" in cli("inspect", tmp_path).out


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_shows_preprocessed_images_and_keeps_names_as_text(cli, manifest, tmp_path):
    path = tmp_path / "page.html"
    assert cli("inspect", manifest, "--out", path, "--model", "cnn", "--image-size", 12).status == 0
    page = Page(path.read_text())
    assert SCRIPT in page.text and not {"script", "i"} & {tag for tag, _ in page.tags}
    shown = {given["title"]: given["src"].partition(",")[2] for tag, given in page.tags if tag == "img"}
    assert len(shown) == 4
    thumbnail = Image.open(io.BytesIO(base64.b64decode(shown[str(tmp_path / '"><b>.png')])))
    assert (thumbnail.size, thumbnail.mode) == ((12, 12), "L")
    assert path.stat().st_mode & 0o077 == 0


def test_the_page_never_replaces_data(cli, manifest):
    before = manifest.read_bytes()
    outcome = cli("inspect", manifest, "--out", manifest)
    assert outcome.status == 2 and ".html" in outcome.err and manifest.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_options_from_a_toml_file_saved_on_any_system(cli, tmp_path, encoding, newline):
    write_images(tmp_path, "a.png", "b.png")
    write(tmp_path / "m.csv", "path,label,numéro\na.png,x,1\nb.png,y,1\n")
    config = write(tmp_path / "c.toml", f'# Étude{newline}unit = "numéro"{newline}'.encode(encoding))
    assert json.loads(cli("inspect", tmp_path / "m.csv", "--json", "--config", config).out)["units"] == 1
