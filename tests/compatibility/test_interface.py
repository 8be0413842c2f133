"""All names, parameters, keywords, commands and flags of version 0.1.0 are still there. More may be added."""

import pytest
from support import public_api
from support.stored import assert_holds, own_module, read
from torch import nn

import hushtune

RELEASED = read("interface.json")


def assert_takes_the_same_calls(now, released):
    by_name = {parameter["name"]: parameter for parameter in now}
    positional = [parameter["name"] for parameter in released if parameter["kind"].startswith("POSITIONAL")]
    assert list(by_name)[: len(positional)] == positional
    for old in released:
        if old["kind"] == "VAR_KEYWORD":  # What it stands for is tried one keyword at a time.
            continue
        new = by_name.pop(old["name"])
        assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), old
        assert "default" not in old or new.get("default") == old["default"], old
    assert all("default" in new or new["kind"].startswith("VAR") for new in by_name.values())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_parameters_and_members(name):
    assert name in hushtune.__all__
    now, released = public_api.describe(name), RELEASED["names"][name]
    assert_takes_the_same_calls(now["parameters"], released["parameters"])
    for member, parameters in released["members"].items():
        assert (now["members"][member] is None) == (parameters is None), member
        if parameters is not None:
            assert_takes_the_same_calls(now["members"][member], parameters)


def test_what_no_signature_shows():
    assert isinstance(hushtune.__version__, str) and issubclass(hushtune.HushtuneError, Exception)
    assert hushtune.Clipper(own_module(), nn.CrossEntropyLoss(reduction="none")).micro_batch_size is None


@pytest.mark.parametrize("taker", RELEASED["keywords"])
def test_every_keyword_is_accepted(tmp_path, monkeypatch, capsys, taker):
    def refusal(**keywords):
        return public_api.refusal(taker, keywords, lambda: capsys.readouterr().err)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "classes.txt").write_text("a\nb")
    assert public_api.UNUSABLE not in refusal(no_such_keyword=1), "keywords are no longer checked first"
    for name, values in RELEASED["keywords"][taker].items():
        for value in values:
            assert public_api.UNUSABLE in refusal(**{name: value}), (name, value)


@pytest.mark.parametrize("function", ["finetune", "simulate", "audit", "langevin"])
def test_options_come_from_a_file(tmp_path, monkeypatch, function):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "options.toml").write_text("no_such_key = 1")
    assert "no_such_key" in public_api.refusal(function, {"config": "options.toml"}, str)


@pytest.fixture(scope="module")
def commands():
    return public_api.commands()


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_arguments_and_flags(commands, command):
    now, released = commands[command], RELEASED["commands"][command]
    count = len(released["arguments"])
    pairs = [*zip(now["arguments"][:count], released["arguments"], strict=True)]
    pairs += [(now["flags"][flag], old) for flag, old in released["flags"].items()]
    for new, old in pairs:
        assert old["required"] or not new["required"]
        free = {"required"} | ({"default"} if old.get("default") in (None, False) else set())
        assert_holds(new, {key: value for key, value in old.items() if key not in free})
    added = [*now["arguments"][count:], *(new for flag, new in now["flags"].items() if flag not in released["flags"])]
    assert not any(new["required"] for new in added)
