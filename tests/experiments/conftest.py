import numpy as np
import pytest


@pytest.fixture
def write_data(tmp_path):
    """Dark and bright noise, which a small network tells apart."""

    def write(seed=0, test_seed=100, name="data.npz"):
        def split(count, seed):
            labels = np.arange(count) % 2
            pixels = np.random.default_rng(seed).integers(0, 120, (count, 8, 8)) + 130 * labels[:, None, None]
            return pixels.astype(np.uint8), labels

        (x_train, y_train), (x_test, y_test) = split(48, seed), split(24, test_seed)
        np.savez(tmp_path / name, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        return tmp_path / name

    return write
