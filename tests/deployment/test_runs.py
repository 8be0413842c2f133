"""Whole runs and their faults: the real operator, coordinator and services, with no FLARE between them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.federation import (
    CLUSTERED,
    SECRET,
    SITES,
    TRUSTING,
    Killed,
    away,
    charges,
    found_in,
    one_charge_each,
    simulated,
    site_run,
    weights_of,
)

import hushtune
from hushtune.deployment import operator, wire
from hushtune.deployment.request_queue import Stopped
from hushtune.errors import HushtuneError, RunError
from hushtune.federated import messages
from hushtune.federated.protocol import Message
from hushtune.options.registry import METHODS, learns_prompts

pytestmark = pytest.mark.usefixtures("blank_figures")


def options_of(method):
    return (TRUSTING | {"clip_space": "features"} if learns_prompts(method) else CLUSTERED) | {"method": method}


@pytest.mark.parametrize("method", [name for name in METHODS if name != "oracle"])
def test_every_method_equals_its_simulation_though_all_restart(local, world, tmp_path, method):
    federation, options, killed = local(insecure_noise_seed=3), options_of(method), []

    def tamper(site, head, packet, deliver):
        reply = deliver(packet)
        if site == "south" and head.get("number") == 2 and not killed:
            killed.append(federation.restart(site))
            raise Killed
        return reply

    federation.tamper = tamper
    out, expected = federation.submit(options), simulated(world, tmp_path / "simulated", options, 3).path
    assert killed and one_charge_each(federation)
    for site in SITES:
        run = site_run(federation.root / site, out)
        assert weights_of(run, site) == weights_of(expected, site)
        assert not (run / "release").exists()
    assert json.loads((out / "private/model/privacy.json").read_text())["guarantee"] is False


@pytest.mark.parametrize("options", [CLUSTERED, options_of("dp-fpl")], ids=["rc-dpfl", "dp-fpl"])
def test_what_each_party_ends_with(local, world, cli, options):
    federation = local()
    out, image = federation.submit(options), next((world / "images").iterdir())
    statement = hushtune.verify(out).statement
    assert cli("verify", out).status == 0
    assert [(party["name"], party["units"]) for party in statement["parties"]] == [
        *zip(SITES, (12, 15, 18), strict=True)
    ]
    for site, party in zip(SITES, statement["parties"], strict=True):
        run = site_run(federation.root / site, out)
        own = json.loads((out / "sites" / f"{site}.json").read_text())
        assert cli("verify", run).status == 0 and hushtune.verify(run).statement == own
        assert own["parties"] == [party] and own["unit_column"] == "patient"
        assert any("a person's records at that site" in limit for limit in own["limits"])
        assert 1.98 <= party["epsilon"] <= 2 and not party["trusts_server"]
        assert cli("predict", run, image).status == 0
        assert hushtune.load(run).classes == hushtune.load(run / "release").classes
        assert 0 <= json.loads((run / "private/metrics.json").read_text())["accuracy"] <= 1
        assert not found_in(run / "release", bytes(world))
    for _, _, _, _, reply in federation.heard:
        assert not any(word in reply for word in (SECRET.encode(), b"accuracy", bytes(world)))


def test_a_site_that_clips_to_more_than_the_server_s_noise_covers_refuses_uncharged(local):
    federation = local(trust_server=True)

    def tamper(site, head, packet, deliver):
        if site == "north" and head["verb"] == "round":
            packet = wire.pack(head | {"max_grad_norm": head["max_grad_norm"] / 2}, wire.unpack(packet)[1])
        return deliver(packet)

    federation.tamper = tamper
    with pytest.raises(RunError, match=r"north refused \(version\)"):
        federation.submit(TRUSTING)
    assert not charges(federation.root / "north")


def test_server_stores_no_trusted_sum_and_never_noises_one_twice(local):
    federation, stored, killed = local(trust_server=True), [], set()

    def tamper(site, head, packet, deliver):
        reply = deliver(packet)
        stored.extend(path.read_bytes() for path in (federation.root / "server").rglob("*") if path.is_file())
        if head["verb"] == "round" and site == "south" and head["number"] not in killed:
            killed.add(head["number"])
            raise Killed
        return reply

    federation.tamper = tamper
    out = federation.submit(TRUSTING)
    assert all(party["trusts_server"] for party in hushtune.verify(out).statement["parties"])
    said = {}
    for site, verb, number, packet, reply in federation.heard:
        if verb == "round":
            assert said.setdefault((site, number), (packet, reply)) == (packet, reply)
    assert len(killed) > 3 and one_charge_each(federation)
    sums = [t for _, reply in said.values() for t in messages.decode(wire.unpack(reply)[1]).tensors.values()]
    sums = [tensor.numpy().tobytes() for tensor in sums if tensor.numel() > 8 and tensor.any()]
    assert sums and not any(total in content for total in sums for content in set(stored))


def test_one_refusal_charges_nobody(local):
    federation = local(per_site={"south": {"cap": 1}})
    with pytest.raises(RunError, match=r"south refused \(cap\)"):
        federation.submit(CLUSTERED)
    assert not any(charges(federation.root / site) for site in SITES)
    out = federation.submit(CLUSTERED, min_sites=2)
    assert [party["name"] for party in hushtune.verify(out).statement["parties"]] == ["north", "west"]
    assert not charges(federation.root / "south")


@pytest.mark.parametrize("options", [CLUSTERED, TRUSTING], ids=["rc-dpfl", "dp-fpl"])
@pytest.mark.parametrize("rounds", [(0, 1), (1, 2)])
def test_site_drops_out_and_returns(local, capsys, options, rounds):
    federation = local(trust_server=True)
    federation.tamper = away("south", rounds=rounds)
    out = federation.submit(options, min_sites=2)
    assert "south is back" in capsys.readouterr().err
    assert hushtune.verify(site_run(federation.root / "south", out)) and one_charge_each(federation)


def test_site_that_missed_the_end_gets_its_model_later(local, capsys):
    federation = local()
    federation.tamper = away("south", rounds=range(2, 99))
    out = federation.submit(CLUSTERED, min_sites=2)
    assert "No model or statement yet at south" in capsys.readouterr().err
    assert hushtune.verify(out) and not (out / "sites" / "south.json").exists()
    federation.tamper = away(rounds=())
    federation.restart_server()
    federation.submit(CLUSTERED, resume=True)
    assert weights_of(site_run(federation.root / "south", out), "south") == weights_of(out, "south")
    assert (out / "sites" / "south.json").exists() and one_charge_each(federation)


def test_too_few_sites_stop_a_run_that_resumes(local):
    federation = local()
    federation.tamper = away("south", "west", rounds=(2,))
    with pytest.raises(RunError, match=r"(?s)needs 2 sites.*west didn't answer.*--resume"):
        federation.submit(CLUSTERED, min_sites=2)
    federation.tamper = away(rounds=())
    with pytest.raises(RunError, match="already holds a run"):
        federation.submit(CLUSTERED)
    with pytest.raises(RunError, match=r"rounds \(it was 4\)"):
        federation.submit(CLUSTERED, rounds=5, resume=True)
    assert hushtune.verify(federation.submit(CLUSTERED, resume=True)) and one_charge_each(federation)


def test_server_that_lost_its_state_gets_no_second_answer(local):
    federation = local()
    federation.tamper = away("west", rounds=(2,))
    with pytest.raises(RunError):
        federation.submit(CLUSTERED)
    shutil.rmtree(federation.root / "server")
    federation.restart_server()
    with pytest.raises(RunError, match=r"north refused \(answered\)"):
        federation.submit(CLUSTERED, resume=True)
    assert one_charge_each(federation)


@pytest.mark.parametrize(
    "forged",
    [
        b"junk",
        wire.pack({"refusal": "<text of the site's choosing>"}),
        wire.pack({}, messages.encode(Message({"update": torch.zeros(3)}))),
        wire.pack({}, messages.encode(Message())),
    ],
    ids=["junk", "code", "shape", "empty"],
)
def test_malformed_reply_counts_as_none(local, capsys, forged):
    federation = local()
    federation.tamper = lambda site, head, packet, deliver: (
        forged if (site, head.get("number")) == ("west", 1) else deliver(packet)
    )
    assert hushtune.verify(federation.submit(CLUSTERED, min_sites=2))
    said = capsys.readouterr().err
    assert "west refused (malformed)" in said and "choosing" not in said


def test_sites_must_agree_on_classes_seed_and_model(local, world, tmp_path):
    from support.tiny_clip import write_tiny_clip

    (tmp_path / "classes.txt").write_text("red\ngreen\nblue")
    write_tiny_clip(tmp_path / "tiny" / "clip", seed=1)
    for policy, words in (
        ({"classes": str(tmp_path / "classes.txt")}, "west has another class list"),
        ({"insecure_noise_seed": 1}, "west has another insecure_noise_seed"),
        ({"model_folder": str(tmp_path)}, r"west refused \(version\)"),
    ):
        federation = local(per_site={"west": policy})
        with pytest.raises(RunError, match=words):
            federation.submit(options_of("promptfl"))
        assert not any(charges(federation.root / site) for site in SITES)


def test_interrupt_aborts_and_the_run_resumes(local):
    federation, asked = local(), []
    ask = federation.ask

    def stop_in_round_two(site, head, packet, deliver):
        if head.get("number") == 2:
            raise Stopped
        return deliver(packet)

    def interrupted(command):
        asked.append(command["verb"])
        if asked == ["status", "start", "status"]:
            raise KeyboardInterrupt
        return ask(command)

    federation.tamper, federation.ask = stop_in_round_two, interrupted
    with pytest.raises(RunError, match=r"aborted\. Add --resume"):
        federation.submit(CLUSTERED)
    assert asked[-1] == "abort"
    federation.tamper = away(rounds=())
    assert hushtune.verify(federation.submit(CLUSTERED, resume=True)) and one_charge_each(federation)


def test_resumes_a_job_and_an_agreement_of_format_1(local):
    federation, stored = local(), Path(__file__).parents[1] / "fixtures" / "deployment-1"
    run = json.loads((stored / "job.json").read_text())["run"]
    for name, folder in (("job.json", "out/private"), ("agreement.json", f"server/{run}")):
        (federation.root / folder).mkdir(parents=True)
        shutil.copy(stored / name, federation.root / folder)
    federation.tamper = away(*SITES, rounds=(0,))
    with pytest.raises(RunError, match="Add --resume to go on from here"):
        federation.submit(CLUSTERED, rounds=40, resume=True)
    assert federation.coordinator.operate({"verb": "status", "run": run})["rounds"] == 41


def test_busy_server_refuses_a_second_run(local):
    federation = local()
    federation.coordinator.work = lambda wait: None
    job = {"options": CLUSTERED, "sites": SITES, "min_sites": 1, "round_timeout": 1}
    assert federation.ask({"verb": "start", "job": job | {"run": "../up"}})["state"] == "failed"
    assert federation.ask({"verb": "start", "job": job | {"run": "20260101-000000-0123abcd"}})["state"] == "running"
    with pytest.raises(RunError, match="busy with run 20260101"):
        federation.submit(CLUSTERED)
    assert not any((federation.root / "out").iterdir())


@pytest.mark.parametrize("name", ["release/../../escaped", "/absolute", "private/job.json"])
def test_operator_writes_only_a_result(tmp_path, name):
    class Line:
        def ask(self, command):
            return {"state": "done", "files": {name: 1}, "content": "eA=="}

    job = operator.make_job(operator.SubmitOptions.build(**CLUSTERED, out=tmp_path / "out"), SITES)
    with pytest.raises(HushtuneError, match="no part of a result"):
        operator.submit(Line(), job, tmp_path / "out")
