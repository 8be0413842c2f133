"""A federation that version 0.1.0 left in the middle of three runs, and its kits.

In each run, north and south have answered a round that the server never finished, and west has not seen it.
"""

import _thread
import json
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.federation import SITES, LocalFederation, site_run
from support.stored import PICTURES, assert_holds, read

import hushtune

FEDERATION = read("expected.json")["federation"]


def split(packet):
    """A packet is the length of its JSON head, that head, and a body."""
    end = 4 + int.from_bytes(packet[:4])
    return json.loads(packet[4:end]), packet[end:]


def ask(path, packet):
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(120)
        link.connect(str(path))
        link.sendall(len(packet).to_bytes(8) + packet)
        with link.makefile("rb") as reply:
            return reply.read(int.from_bytes(reply.read(8)))


def replies_of_site(cli, policy, packets):
    """Runs the data half of ``hushtune site`` until it has answered the packets, and ends it with SIGTERM."""
    ended = threading.Event()

    def converse(path):
        replies = []
        try:
            while len(replies) < len(packets) and not ended.is_set():
                try:
                    replies.append(ask(path, packets[len(replies)]))
                except (FileNotFoundError, ConnectionRefusedError):
                    time.sleep(0.02)
            return replies
        finally:
            if not ended.is_set():
                _thread.interrupt_main(signal.SIGTERM)

    with tempfile.TemporaryDirectory() as short, ThreadPoolExecutor(1) as pool:
        replies = pool.submit(converse, Path(short, "socket"))
        try:
            outcome = cli("site", "--only", "data", "--policy", policy, "--socket", Path(short, "socket"))
        finally:
            ended.set()
        assert outcome.status == 0, outcome.err
        return replies.result()


def test_a_site_repeats_its_replies_and_gives_no_second_answer(stored, cli, charges):
    before = charges("federation/north/ledger.sqlite")
    requests = [Path(f"messages/{name}-to-north.bin").read_bytes() for name in FEDERATION["jobs"]]
    other = requests[-1][:-4] + b"edit"
    *replies, refusal = replies_of_site(cli, "federation/north/policy.toml", [*requests, other])
    assert replies == [Path(f"messages/{name}-from-north.bin").read_bytes() for name in FEDERATION["jobs"]]
    assert split(refusal)[0]["refusal"] == "answered" and not split(refusal)[1]
    assert charges("federation/north/ledger.sqlite") == before


@pytest.mark.parametrize("name", FEDERATION["jobs"])
def test_server_sites_and_operator_resume_a_run_at_no_new_charge(stored, charges, name):
    job, ledgers = FEDERATION["jobs"][name], [f"federation/{site}/ledger.sqlite" for site in SITES]
    before = list(map(charges, ledgers))
    run = json.loads(Path(f"federation/operator/{name}/private/job.json").read_text())["run"]
    plans = json.loads(Path(f"federation/server/{run}/agreement.json").read_text())["plans"]
    federation = LocalFederation(stored / "data", stored / "federation", **FEDERATION["policy"])
    try:
        out = federation.submit(job["options"], name=f"operator/{name}", resume=True)
    finally:
        federation.close()
    said = {(site, number): reply for site, verb, number, _, reply in federation.heard if verb == "round"}
    assert min(number for _, number in said) == job["round"]
    for site in ("north", "south"):
        assert split(said[site, job["round"]])[1] == split(Path(f"messages/{name}-from-{site}.bin").read_bytes())[1]
    assert list(map(charges, ledgers)) == before
    assert hushtune.verify(out)
    for site in SITES:
        own = site_run(stored / "federation" / site, out)
        verified = hushtune.verify(own)
        assert verified
        assert_holds(verified.statement["parties"], [{key: plans[site][key] for key in ("epsilon", "mechanisms")}])
        assert len(hushtune.load(own, site).predict(PICTURES)) == len(PICTURES)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["site", "kits/north", "--policy", "federation/south/policy.toml"], "the kit for 'north'"),
        (["submit", "kits/operator", "--epsilon", 1, "--out", "new", "--sites", "east"], "sites are north"),
        (["site", "kits/server"], "the server's kit"),
    ],
    ids=["site", "operator", "server"],
)
def test_a_kit_is_read(stored, cli, arguments, words):
    """Each command has a mistake that only the kit's content shows, so none goes on to connect."""
    pytest.importorskip("nvflare")
    outcome = cli(*arguments)
    assert outcome.status == 2 and words in outcome.err


def test_the_authority_adds_a_site_and_leaves_the_old_kits_alone(stored, cli):
    """The fixture holds no private key, so the authority gets new ones, in FLARE's own format."""
    pytest.importorskip("nvflare")
    assert cli("provision", "federation.toml", "--out", "keys").status == 0
    Path("keys/authority/cert.json").rename("kits/authority/cert.json")
    before = {path: path.read_bytes() for path in Path("kits/north").rglob("*.*")}
    Path("federation.toml").write_text(Path("federation.toml").read_text().replace('"north"', '"north", "east"'))
    outcome = cli("provision", "federation.toml", "--out", "kits")
    assert outcome.status == 0, outcome
    assert Path("kits/east/flare/startup/client.crt").is_file()
    assert {path: path.read_bytes() for path in before} == before
