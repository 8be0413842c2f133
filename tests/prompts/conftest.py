import pytest
from support.prompts import read_patients, write_colours
from support.tiny_clip import write_tiny_clip, write_tiny_siglip


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return write_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(params=["clip", "siglip"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def patients(colours):
    return read_patients(colours)
