"""The examples of the tutorial and the reference run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import hushtune

ROOT = Path(__file__).parents[2]


def test_the_tutorial_and_the_recomputation_run(cli, tmp_path, colours, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("hushtune.models.sources.source.DEFAULT_MODEL", tiny_model)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(colours, "scans")
    text = (ROOT / "docs/tutorial.md").read_text() + (ROOT / "docs/reference.md").read_text()
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            result = cli(*shlex.split(line)[1:])
            assert result.status == 0, result.err
    _, stated, recomputed = capsys.readouterr().out.splitlines()[-1].split()
    assert float(recomputed) == pytest.approx(float(stated), rel=1e-3)


def test_the_demo_runs_twice(cli, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("hushtune.models.sources.source.DEFAULT_MODEL", tiny_model)
    monkeypatch.setattr("hushtune.api.demonstration.IMAGE_SIZE", 16)
    monkeypatch.chdir(tmp_path)
    for name in ("hushtune-demo", "hushtune-demo-2"):
        result = cli("demo")
        assert result.status == 0
        assert hushtune.verify(name)
    for line in result.err.split("Try next:\n")[1].splitlines()[:-1]:
        assert cli(*shlex.split(line)[1:]).status == 0


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_code_that_has_to_be_trusted_can_be_read_in_one_sitting():
    names = re.findall(r"`(\w+/\w+\.py)`", (ROOT / "docs/guarantee.md").read_text())
    assert {"privacy/sums.py", "privacy/noise.py", "privacy/mechanism.py"} <= set(names)
    assert sum(len((ROOT / "src/hushtune" / name).read_text().splitlines()) for name in names) < 2500
