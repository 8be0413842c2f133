"""Provisioning, the job that FLARE may run, and the commands' refusals. No FLARE process starts here."""

import json
import shutil
import socket
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest

from hushtune.api.deployment import provision
from hushtune.deployment.flare import job, workspace
from hushtune.deployment.kits import Kit

FILE = 'server = "localhost"\nport = {port}\nsites = ["north", "south"]\n'


@pytest.fixture(scope="module")
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture(scope="module")
def kits(tmp_path_factory, taken_port):
    pytest.importorskip("nvflare")
    root = tmp_path_factory.mktemp("provisioned")
    (root / "federation.toml").write_text(FILE.format(port=taken_port))
    provision(root / "federation.toml", root / "kits")
    return root / "kits"


def test_each_kit_holds_its_own_key_alone(kits):
    assert sorted(path.name for path in kits.iterdir()) == ["authority", "north", "operator", "server", "south"]
    keys = list(kits.rglob("*.key"))
    assert len({key.read_bytes() for key in keys}) == len(keys) == 4
    for path in (kits, *kits.iterdir(), *keys, kits / "authority" / "cert.json"):
        assert path.stat().st_mode & 0o077 == 0
    assert not list(kits.rglob("*.sh"))


def test_adding_a_site_keeps_the_other_kits(kits, cli, tmp_path, taken_port):
    out = shutil.copytree(kits, tmp_path / "kits")
    (file := tmp_path / "more.toml").write_text(FILE.format(port=taken_port).replace('"south"', '"south", "west"'))
    assert cli("provision", file, "--out", out).out == f"{out / 'west'}\n"
    for name in ("north/flare/startup/client.key", "server/flare/startup/server.key"):
        assert (out / name).read_bytes() == (kits / name).read_bytes()
    assert len({path.read_bytes() for path in out.rglob("rootCA.pem")}) == 1
    assert Kit.read(out / "operator", "operator").sites == ("north", "south", "west")
    file.write_text(FILE.format(port=1))
    assert "another server or port" in cli("provision", file, "--out", out).err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('sites = ["a"]', "server is required"),
        ('server = "localhost:8002"\nsites = ["a"]', "with no port"),
        ('server = "localhost"\nsites = []', "1 to 1000 sites"),
        ('server = "localhost"\nsites = ["a", "A"]', "a name of its own"),
        ('server = "localhost"\nsites = ["../a"]', "starts with a letter"),
        ('server = "localhost"\nsites = ["Server"]', "is none of"),
        ('server = "localhost"\nsites = ["localhost"]', "server's name"),
    ],
)
def test_bad_federation_file(kits, cli, tmp_path, text, words):
    (tmp_path / "file.toml").write_text(text)
    outcome = cli("provision", tmp_path / "file.toml", "--out", tmp_path / "out")
    assert outcome.status == 2 and words in outcome.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("server {kits}/north", "Use it with 'hushtune site'"),
        ("server {kits}", "not a kit"),
        ("server {kits}/server", "Can't listen on port"),
        ("site", "Give the site's kit"),
        ("site {kits}/north", "methods is required"),
        ("site {kits}/north --only flare", "--only and --socket go together"),
        ("site {kits}/north --only data --socket s", "give --policy and no kit"),
        ("site {kits}/north --only flare --socket " + "s" * 110, "a shorter one"),
        ("submit {kits}/operator --out {out} --epsilon inf", "Sites refuse --epsilon inf"),
        ("submit {kits}/operator --out {out} --epsilon 1 --method oracle", "only simulate knows"),
        ("submit {kits}/operator --out {out} --epsilon 1 --model ./here", "not a path"),
        ("submit {kits}/operator --out {out} --epsilon 1 --model cnn --sites east", "no site 'east'"),
        ("submit {kits}/operator --out {out} --epsilon 1 --model cnn --min-sites 3", "has 2 sites"),
        ("submit {kits}/operator --out {out} --epsilon 1 --model cnn --resume", "no run to resume"),
    ],
)
def test_mistakes(kits, cli, tmp_path, command, words):
    outcome = cli(*(word.format(kits=kits, out=tmp_path / "out") for word in command.split()))
    assert outcome.status == 2 and words in outcome.err


def test_one_process_a_kit(kits, cli):
    with Kit.read(kits / "server", "server").held():
        assert "Another process" in cli("server", kits / "server").err


@pytest.mark.parametrize("command", ["provision f --out o", "server k", "site k", "submit k", "submit k --abort"])
def test_without_the_extra(cli, monkeypatch, command):
    def missing(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr("hushtune.deployment.flare.version", missing)
    outcome = cli(*command.split())
    assert outcome.status == 2 and "hushtune[flare]" in outcome.err


@pytest.mark.parametrize("change", ["custom/evil.py", "config/extra.json", "folder", "link", "executor", "missing"])
def test_any_other_job_is_refused(tmp_path, change):
    app = job.write_job(tmp_path) / "app"
    client = app / "config" / "config_fed_client.json"
    assert job.is_our_app(app)
    if change == "executor":
        client.write_text(client.read_text().replace(job.EXECUTOR, "subprocess.Popen"))
    elif change == "link":
        client.symlink_to(client.rename(tmp_path / "elsewhere.json"))
    elif change == "missing":
        client.unlink()
    elif change == "folder":
        (app / "custom").mkdir()
    else:
        (app / change).parent.mkdir(exist_ok=True)
        (app / change).write_text("{}")
    assert not job.is_our_app(app)


@pytest.mark.parametrize("role", ["site", "server"])
def test_policy_is_written_anew_at_every_start(tmp_path, role):
    for name in ("startup/client.key", "local/authorization.json", "local/custom/evil.py", "old-job/app"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    workspace.reset(tmp_path, role)
    assert (tmp_path / "startup/client.key").exists()
    assert not (tmp_path / "local/custom").exists() and not (tmp_path / "old-job").exists()
    [rights] = json.loads((tmp_path / "local/authorization.json").read_text())["permissions"].values()
    assert rights["byoc"] == "none" and "shell_commands" not in rights
    resources = json.loads((tmp_path / "local/resources.json").read_text())
    assert resources["class_allow_list"] == [job.EXECUTOR if role == "site" else job.CONTROLLER]
    assert resources["allow_log_streaming"] is False and "log" not in str([c["id"] for c in resources["components"]])


def test_reads_a_kit_of_format_1(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "deployment-1" / "kit.json", tmp_path)
    (tmp_path / "flare" / "startup").mkdir(parents=True)
    (tmp_path / "flare" / "startup" / "rootCA.pem").touch()
    assert Kit.read(tmp_path, "site").address == "localhost:8002"
