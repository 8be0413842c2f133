"""What ``verify`` passes and fails, in releases of every format."""

import json
import re
import shutil

import pytest
from support.stored import FIXTURES, STORED

import hushtune
from hushtune.privacy import accounting
from hushtune.privacy.plan import Plan
from hushtune.runs.card import model_card

RELEASES = {1: STORED / "finished/first/release", 2: FIXTURES / "release-2"}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    folder = shutil.copytree(RELEASES[request.param], tmp_path / "release")
    assert hushtune.verify(folder).statement["format"] == request.param
    assert hushtune.verify(folder)
    return folder


def problems(release):
    return " ".join(hushtune.verify(release).problems)


def restate(release, edit, card_too=False):
    statement = json.loads((release / "privacy.json").read_text())
    edit(statement)
    (release / "privacy.json").write_text(json.dumps(statement))
    if card_too:
        (release / "README.md").write_text(model_card(statement, json.loads((release / "hushtune.json").read_text())))


@pytest.mark.parametrize("name", ["samples/1.png", ".hidden/scan", "labels.csv", "LICENSE", "a/README.md"])
def test_a_stray_file_fails(release, name):
    (release / name).parent.mkdir(exist_ok=True)
    shutil.copy(next(STORED.rglob("*.png")), release / name)
    assert f"{name} is not in the statement" in problems(release)


def test_a_link_to_a_folder_fails(release):
    (release / "data").symlink_to(STORED / "data")
    assert "data is not in the statement" in problems(release)


def test_a_publisher_may_add_a_licence_and_words(release):
    (release / "LICENSE").write_text("Apache-2.0")
    (release / ".gitattributes").write_text("*.safetensors filter=lfs")
    card = (
        "---\nlicense: apache-2.0\n---\n"
        + (release / "README.md").read_text()
        + "\nIt spent under ε = 50, with Adam's epsilon=1e-08."
    )
    (release / "README.md").write_bytes(card.replace("\n", "\r\n").encode("utf-8-sig"))
    assert hushtune.verify(release)


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: re.sub(r"Epsilon [\d.]+", "Epsilon 0.01", card),
        lambda card: re.sub(r"delta [\de.-]+\*", "delta 1e-12*", card),
        lambda card: re.sub(r"\| (\d+) \| [\d.]+ \|", r"| \1 | 0.01 |", card),
        lambda card: re.sub(r"for [^,]+, labels", "for a hospital, labels", card),
        lambda card: card + "\nIn short, **ε** = 0.01.",
        lambda card: "With an epsilon of .1\n" + card,
        lambda card: card + "It has an epsilon value of 0.1",
        lambda card: re.sub(r"at most [\d.]+%", "at most 1.1%", card),
        lambda card: re.sub(r"- The relation.*", "", card),
        lambda card: card + "Trained with epsilon = 0.",
        lambda card: "",
    ],
)
def test_a_card_that_says_something_else_fails(release, edit):
    (release / "README.md").write_text(edit((release / "README.md").read_text()))
    assert "The card" in problems(release)


def test_a_large_delta_fails_though_all_else_agrees(release):
    def edit(statement):
        [party] = statement["parties"]
        party.update(delta=0.2, epsilon=accounting.epsilon(Plan.from_json(party).mechanisms, 0.2, party["grid"]))

    restate(release, edit, card_too=True)
    assert "not below 1/N" in problems(release)


def test_a_changed_unit_fails(release):
    restate(release, lambda statement: statement.update(unit_column="family"))
    assert problems(release)


@pytest.mark.parametrize("version", [1, 2])
def test_the_weights_contradict_a_statement_that_was_changed_with_its_card(tmp_path, version):
    def edit(statement):
        statement.update(unit_column="family", format=version)
        statement["parties"][0].update(unit_column="family")

    release = shutil.copytree(RELEASES[2], tmp_path / "release")
    restate(release, edit, card_too=True)
    assert "released under another statement" in problems(release)


def test_a_class_may_be_called_like_an_epsilon(tmp_path, colours):
    data = shutil.copytree(colours / "train", tmp_path / "data")
    (data / "red").rename(data / "epsilon 0.1")
    assert hushtune.verify(hushtune.finetune(data, model="cnn", tune="lp", epsilon=1, out=tmp_path / "run").path)


@pytest.mark.parametrize(("name", "key"), [("release/hushtune.json", "classes"), ("release/privacy.json", "parties")])
def test_a_damaged_record_is_named(tmp_path, name, key):
    run = shutil.copytree(STORED / "finished/first", tmp_path / "run")
    (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {key: 3}))
    with pytest.raises(hushtune.HushtuneError, match=f"damaged at {key}"):
        hushtune.load(run) if key == "classes" else hushtune.report(run)
