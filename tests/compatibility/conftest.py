"""What a released version stored or offered must work in every later one.

When one of these tests fails, mend the code. Never regenerate a fixture, or edit an expected value.
"""

import json

import pytest
from support.stored import unpack


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A fresh copy of all that version 0.1.0 stored, as the current folder."""
    folder = unpack(tmp_path / "stored")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HUSHTUNE_HOME", str(folder / "home"))
    return folder


@pytest.fixture
def accounts(cli):
    """What ``ledger show`` says of a ledger file."""

    def show(ledger):
        shown = cli("ledger", "show", "--json", "--ledger", ledger)
        assert shown.status == 0, shown.err
        return json.loads(shown.out)["datasets"]

    return show


@pytest.fixture
def charges(accounts):
    return lambda ledger: [(run["time"], run["epsilon"]) for account in accounts(ledger) for run in account["runs"]]
