import pytest
from support.federation import LocalFederation, write_world


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return write_world(tmp_path_factory.mktemp("world"))


@pytest.fixture
def local(world, tmp_path, monkeypatch):
    """Makes federations that run in this process."""
    monkeypatch.setattr("hushtune.deployment.operator._POLL_SECONDS", 0)
    made = []

    def make(**policy):
        made.append(LocalFederation(policy.pop("world", world), tmp_path / f"federation-{len(made)}", **policy))
        return made[-1]

    yield make
    for federation in made:
        federation.close()
