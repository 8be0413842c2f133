import itertools

import pytest
from support.audits import small_network, write_patients

import hushtune
from hushtune.data import load_data
from hushtune.options.data import DataOptions


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("patients"))


@pytest.fixture(scope="session")
def patients(manifest):
    return load_data(manifest, DataOptions(unit="patient"))


@pytest.fixture
def audit(patients, tmp_path, monkeypatch):
    """Seeded audits of a small network. The page takes longer than they do, and has tests of its own."""
    monkeypatch.setattr("hushtune.api.auditing.write_report", lambda path, results: None)
    numbers = itertools.count()

    def run(data=patients, **keywords):
        usual = {"epsilon": 1, "insecure_noise_seed": 0, "gradient_canaries": 1000, "device": "cpu"}
        if "model" not in keywords:
            usual |= {"model": small_network(), "image_size": 8}
        return hushtune.audit(data, out=tmp_path / f"audit-{next(numbers)}", **usual | keywords).results

    return run
