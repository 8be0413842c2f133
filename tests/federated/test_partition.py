import numpy as np
import pytest
from support.clustered import CLASSES, images

from hushtune.errors import DataError, OptionError
from hushtune.federated.partition import Partition

PATIENTS = [f"p{number // 3 if number < 90 else number}" for number in range(200)]


@pytest.mark.parametrize(
    ("spec", "count"), [("iid", 7), ("dirichlet:0.01", 20), ("classes", 3), ("rotate:1,2", None), ("flip:2,2,1", 5)]
)
def test_sites_get_disjoint_whole_units(spec, count):
    train = images(200, unit_column="patient", patient=PATIENTS)
    sites = Partition.parse(spec, count).deal(train, images(50, seed=1), seed=3)
    assert len(sites.train) == (count or 3)
    assert sorted(row for part in sites.train.values() for row in part.rows) == list(range(200))
    assert sorted(row for part in sites.test.values() for row in part.rows) == list(range(50))
    assert sum(part.unit_count for part in sites.train.values()) == train.unit_count
    assert bool(sites.notes) == (spec[0] in "dc")


def test_the_seed_alone_decides_an_even_deal():
    train = images(100)
    first, relabelled, other = (
        Partition.parse("iid", 4).deal(data, seed=seed).train["site-00"].rows.tolist()
        for data, seed in ((train, 0), (train.relabelled(train.labels[::-1].copy()), 0), (train, 1))
    )
    assert first == relabelled != other


def test_groups_are_turned_or_relabelled_in_training_and_in_testing():
    train = images(60)
    turned, flipped = (Partition.parse(f"{kind}:1,2").deal(train, train) for kind in ("rotate", "flip"))
    assert turned.true_groups == flipped.true_groups == {"site-00": 0, "site-01": 1, "site-02": 1}
    for part in (turned.train["site-02"], turned.test["site-02"]):
        assert np.array_equal(part.image(0), np.rot90(train.image(part.rows[0])))
    for part in (flipped.train["site-02"], flipped.test["site-02"]):
        assert np.array_equal(part.labels, (train.labels[part.rows] + 1) % len(CLASSES))


def test_a_site_is_tested_on_its_own_mix_of_classes():
    by_class = Partition.parse("classes", 2).deal(images(100), images(50))
    held = [set(part.labels) for part in by_class.train.values()]
    assert held == [set(part.labels) for part in by_class.test.values()]
    assert not held[0] & held[1]
    skewed = Partition.parse("dirichlet:0.3", 3).deal(images(1000), images(500))
    for name, part in skewed.train.items():
        counts = [np.bincount(each.labels, minlength=5) for each in (part, skewed.test[name])]
        assert np.abs(counts[0] - 2 * counts[1]).max() <= 3
        assert np.ptp(counts[0]) > 50


def test_a_column_names_the_sites(capsys):
    train = images(6, Site=["North", "north ", "South", "South", "East", "East"], region=list("aaaabb"))
    partition = Partition.parse("column:site", group_column="region")
    sites = partition.deal(train, images(3, site=["SOUTH", "North", "West"]))
    assert {name: part.rows.tolist() for name, part in sites.test.items()} == {"North": [1], "South": [0]}
    assert sites.true_groups == {"East": 0, "North": 1, "South": 1}
    assert "counts as public" in sites.notes[0]
    assert "1 test images belong to no site" in capsys.readouterr().err
    assert [len(part) for part in partition.deal(train, images(3)).test.values()] == [3, 3, 3]


def test_a_unit_at_two_sites_is_refused():
    train = images(4, unit_column="patient", patient=["p1", "p2", "p2", "p3"], site=["A", "A", "B", "B"])
    with pytest.raises(DataError, match="'p2' is at both 'A' and 'B'"):
        Partition.parse("column:site").deal(train)


@pytest.mark.parametrize(
    ("spec", "count", "message"),
    [
        *((spec, 2, "There is no --partition") for spec in ("", "random", "iid:3", "column:", "column")),
        *((spec, 2, "above 0") for spec in ("dirichlet", "dirichlet:0", "dirichlet:nan", "rotate:", "flip:2,,0")),
        ("rotate:1.5", None, "whole numbers"),
        ("rotate:1,1,1,1,1", None, "four at most"),
        ("flip:1,1,1,1,1,1", None, "fewer groups"),
        ("flip:1,2", 4, "has 3 sites, not 4"),
        ("iid", None, "Add --sites"),
        ("iid", 21, "too few for 21 sites"),
        ("classes", 6, "5 classes to 6 sites"),
        ("column:site", 3, "has 2 sites, not 3"),
        ("column:ward", None, "no column 'ward'"),
        ("column:gappy", None, "empty for 'image 19'"),
    ],
)
def test_a_malformed_partition_is_named(spec, count, message):
    with pytest.raises((OptionError, DataError), match=message):
        Partition.parse(spec, count).deal(images(20, site=["A", "B"] * 10, gappy=["A"] * 19 + [" "]))
