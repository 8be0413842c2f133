"""A secure sum among deployed sites: their keys and policies, a server that lies, and rounds that fail."""

import json
import shutil
import stat

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from support.federation import (
    CLUSTERED,
    SECURE,
    SITES,
    TRUSTING,
    Killed,
    away,
    charges,
    found_in,
    one_charge_each,
    secure_policies,
    simulated,
    site_run,
    weights_of,
)

import hushtune
from hushtune.deployment import identities, wire
from hushtune.errors import OptionError, RunError
from hushtune.federated import messages
from hushtune.federated.protocol import Message
from hushtune.privacy.accounts import Cap
from hushtune.privacy.ledger import Ledger
from hushtune.privacy.mechanism import Sample

pytestmark = pytest.mark.usefixtures("blank_figures")

RUNS = {
    "fedavg": SECURE,
    "rc-dpfl": SECURE | {"method": "rc-dpfl", "clusters": 2},
    "dp-fpl in prompt space": TRUSTING | {"secure_sum": True},
    "dp-fpl in prompt space, projected": TRUSTING | {"secure_sum": True, "directions": 2},
    "dp-fpl in feature space": TRUSTING | {"secure_sum": True, "clip_space": "features"},
}


def nobody_is_charged(federation):
    return not any(charges(federation.root / site) for site in SITES)


def turn(federation, site, number):
    """The latest instruction of that round, and the reply."""
    return next(heard[3:] for heard in reversed(federation.heard) if heard[:3] == (site, "round", number))


def rewritten(packet, **fields):
    head, body = wire.unpack(packet)
    request = messages.decode(body)
    return wire.pack(head, messages.encode(Message(request.tensors, {**request.fields, **fields})))


def refusal(reply):
    return wire.unpack(reply)[0].get("refusal")


def stopped_in_round(federation, number):
    """West never hears of that round, so the others have answered it, and the run stands still."""
    federation.tamper = away("west", rounds=(number,))
    with pytest.raises(RunError, match="west didn't answer"):
        federation.submit(SECURE)
    federation.tamper = away(rounds=())
    return federation


@pytest.mark.parametrize("name", RUNS)
def test_a_run_equals_its_simulation_and_a_killed_site_sends_the_same_bytes(secure, world, tmp_path, name):
    federation, killed = secure(insecure_noise_seed=3), []

    def tamper(site, head, packet, deliver):
        reply = deliver(packet)
        if site == "south" and head.get("number") == 2 and not killed:
            killed.append(federation.restart(site))
            raise Killed
        return reply

    federation.tamper = tamper
    out, expected = federation.submit(RUNS[name]), simulated(world, tmp_path / "simulated", RUNS[name], 3).path
    first, again = (heard[4] for heard in federation.heard if heard[:3] == ("south", "round", 2))
    assert first == again and one_charge_each(federation)
    for site in SITES:
        assert weights_of(site_run(federation.root / site, out), site) == weights_of(expected, site)


def test_secret_noise_is_repeated_too_and_every_party_states_both_epsilons(secure, cli):
    federation = stopped_in_round(secure(), 2)
    packet, reply = turn(federation, "north", 2)
    assert messages.decode(wire.unpack(reply)[1]).tensors["update"].dtype == torch.int64
    federation.restart("north")
    assert federation.services["north"].answer(packet) == reply
    out = federation.submit(SECURE, resume=True)
    for site, party in zip(SITES, hushtune.verify(out).statement["parties"], strict=True):
        verified = hushtune.verify(site_run(federation.root / site, out))
        assert verified and verified.statement["parties"] == [party] and not party["trusts_server"]
        assert party["colluders"] == 1 and party["epsilon"] <= 2 < party["epsilon_alone"]
        assert " alone)" in cli("ledger", "show", "--ledger", federation.root / site / "ledger.sqlite").out
        assert not found_in(verified.folder, b"PRIVATE KEY")
    assert not any(b"PRIVATE KEY" in heard[4] for heard in federation.heard)


def test_a_round_is_not_answered_again_for_a_smaller_roster(secure):
    federation = stopped_in_round(secure(), 2)
    packet, _ = turn(federation, "north", 2)
    for _ in range(2):
        for roster in (["north", "south"], ["north"]):
            assert refusal(federation.services["north"].answer(rewritten(packet, roster=roster))) == "answered"
        federation.restart("north")


def test_a_site_that_lost_its_run_folder_does_not_use_its_masks_again(secure):
    federation = stopped_in_round(secure(), 2)
    packet, run = turn(federation, "north", 2)[0], site_run(federation.root / "north", federation.root / "out")
    federation.services["north"].close()
    key = (run / ".run-key.pem").read_bytes()
    shutil.rmtree(run)
    assert refusal(federation.services["north"].answer(packet)) == "changed"
    run.mkdir(exist_ok=True)
    (run / ".run-key.pem").write_bytes(key)
    assert refusal(federation.services["north"].answer(packet)) == "answered"


@pytest.mark.parametrize(
    "lie",
    [
        {"roster": [*SITES, "east"]},
        {"roster": [*SITES, "south"]},
        {"roster": "north"},
        {"roster": None},
        {"deviation": 1e-3},
        {"deviation": "1"},
    ],
    ids=str,
)
def test_a_request_that_would_weaken_the_noise_gets_no_sum(secure, lie):
    federation, replies = secure(), []

    def tamper(site, head, packet, deliver):
        if (site, head.get("number")) != ("north", 1):
            return deliver(packet)
        replies.append(deliver(rewritten(packet, **lie)))
        return None

    federation.tamper = tamper
    with pytest.raises(RunError):
        federation.submit(SECURE)
    ((head, body),) = map(wire.unpack, replies)
    assert not body and (head.get("refusal") == "malformed" or head.get("lost"))


@pytest.mark.parametrize("verb", ["peers", "round"])
@pytest.mark.parametrize("forgery", ["swapped", "self-signed", "missing"])
def test_a_key_that_the_peer_did_not_sign_is_refused_before_the_charge(secure, verb, forgery):
    federation, ours = secure(), X25519PrivateKey.generate().public_key().public_bytes_raw().hex()

    def tamper(site, head, packet, deliver):
        if site != "north" or head["verb"] != verb:
            return deliver(packet)
        offers = head["offers"]
        forged = {"swapped": ours + offers["south"][64:], "self-signed": offers["west"], "missing": ""}[forgery]
        return deliver(wire.pack(head | {"offers": offers | {"south": forged}}, wire.unpack(packet)[1]))

    federation.tamper = tamper
    with pytest.raises(RunError, match=r"north refused \(peers\)"):
        federation.submit(SECURE)
    assert not charges(federation.root / "north")


def test_policies_that_rule_a_job_out_charge_nobody(secure, local, tmp_path):
    keys, stranger = secure_policies(tmp_path / "keys")["north"], identities.identity(tmp_path / "stranger.pem")[0]
    for north, code in (
        ({"secure_sum": False}, "secure-sum"),
        ({"colluders": 2}, "secure-sum"),
        ({"peers": {"south": keys["peers"]["south"]}}, "peers"),  # To north, west is a site that the server invented.
        ({"peers": keys["peers"] | {"west": stranger}}, "peers"),
    ):
        federation = secure(per_site={"north": north})
        with pytest.raises(RunError, match=rf"north refused \({code}\)"):
            federation.submit(SECURE)
        assert nobody_is_charged(federation)
    assert hushtune.verify(federation.submit(CLUSTERED))  # It still takes jobs without a secure sum.


def test_two_sites_under_one_cap_do_not_both_take_part(secure, world, tmp_path):
    assert hushtune.verify(secure(ledger=str(tmp_path / "apart.sqlite")).submit(SECURE))
    rows = (world / "south.csv").read_text().replace(",south-0,", ",north-0,").replace("images/", f"{world}/images/")
    (tmp_path / "south.csv").write_text(rows)
    federation = secure(
        {"south": {"data": str(tmp_path / "south.csv")}}, ledger=str(tmp_path / "one.sqlite"), test=None
    )
    with pytest.raises(RunError, match=r"(?s)north refused \(secure-sum\).*south refused \(secure-sum\)"):
        federation.submit(SECURE)
    assert not Ledger(tmp_path / "one.sqlite").entries()
    assert hushtune.verify(federation.submit(SECURE, "without south", sites="north,west"))
    assert hushtune.verify(federation.submit(CLUSTERED, "each with the whole noise"))


def test_a_cap_that_joins_two_sites_after_their_offers_stops_the_run(secure, world):
    federation = secure()

    def tamper(site, head, packet, deliver):
        if head["verb"] == "peers" and not Ledger().begun:
            Ledger().set_cap(str(world.resolve()), Cap(100, 1e-3))
        return deliver(packet)

    federation.tamper = tamper
    with pytest.raises(RunError, match=r"refused \(secure-sum\)"):
        federation.submit(SECURE)
    assert nobody_is_charged(federation)


def test_a_policy_whose_keys_cannot_be_right_is_refused_at_the_start(secure, tmp_path):
    peers = secure_policies(tmp_path / "keys")["north"]["peers"]
    for north, words in (
        ({"identity": None}, "identity"),
        ({"identity": str(tmp_path / "none.pem")}, "hushtune identity FILE"),
        ({"peers": peers | {"west": peers["south"]}}, "count twice"),
        ({"peers": peers | {"north": peers["south"]}}, "another key for 'north'"),
        ({"peers": peers | {"west": "ssh-ed25519 AAAA"}}, "44 characters"),
    ):
        with pytest.raises(OptionError, match=words):
            secure(per_site={"north": north})


def test_the_identity_command_makes_a_key_once(cli, tmp_path):
    made, read = (cli("identity", tmp_path / "new" / "identity.pem") for _ in range(2))
    assert made.out == read.out and len(made.out.strip()) == 44 and "Made" in made.err and "Read" in read.err
    assert stat.S_IMODE((tmp_path / "new" / "identity.pem").stat().st_mode) == 0o600
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("identity", tmp_path / "notes.txt").status == 2 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", RUNS)
def test_the_run_goes_on_with_a_smaller_roster_until_the_site_is_back(secure, capsys, name):
    federation = secure()
    federation.tamper = away("south", rounds=(1, 2))
    out = federation.submit(RUNS[name] | {"rounds": 6}, min_sites=2)
    assert "south is back" in capsys.readouterr().err
    assert hushtune.verify(site_run(federation.root / "south", out)) and one_charge_each(federation)
    if name == "fedavg":
        rosters = [messages.decode(wire.unpack(turn(federation, "north", n)[0])[1]).fields["roster"] for n in range(5)]
        assert [len(roster) for roster in rosters] == [3, 3, 2, 2, 3]


@pytest.mark.parametrize("options", [CLUSTERED, SECURE], ids=["apart", "secure"])
def test_a_round_that_fails_after_its_noise_is_spent_and_the_run_ends_with_every_site(
    secure, monkeypatch, capsys, options
):
    federation, real = secure(), Sample.release

    def fail(self, clipped, channel=None):
        real(self, clipped, channel)
        raise MemoryError

    def tamper(site, head, packet, deliver):
        with monkeypatch.context() as patch:
            if (site, head.get("number")) == ("south", 2):
                patch.setattr(Sample, "release", fail)
            return deliver(packet)

    federation.tamper = tamper
    out = federation.submit(options)
    assert "Round 3 failed at south" in capsys.readouterr().err
    assert all(hushtune.verify(site_run(federation.root / site, out)) for site in SITES) and one_charge_each(federation)
    assert json.loads((out / "sites" / "south.json").read_text())["parties"][0]["epsilon"] <= 2
