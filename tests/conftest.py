import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The models are tiny, and tests run side by side.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _session_folders(tmp_path_factory):
    """Keeps fixtures of wide scope away from the user's own ledger and cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUSHTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HUSHTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HUSHTUNE_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("HUSHTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def blank_figures(monkeypatch):
    """For tests that read no report: turning its figures into pixels takes a third of a tiny run's time."""
    monkeypatch.setattr("hushtune.reporting.page.save_png", lambda figure, picture: None)


@pytest.fixture(scope="session")
def shared_data():
    """Third-party sample files, which the project doesn't ship."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    path = Path(os.environ.get("HUSHTUNE_TEST_DATA", beside))
    if not path.is_dir():
        pytest.skip("set HUSHTUNE_TEST_DATA to a folder of sample files")
    return path


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""
    from hushtune.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny import write_backbone

    return write_backbone(tmp_path_factory.mktemp("tiny-dinov2"))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three easy classes, 120 training and 24 test images. Don't change them."""
    from support.tiny import write_folders

    return write_folders(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    from support.clinic import write_clinic

    return write_clinic(tmp_path_factory.mktemp("clinic"))
