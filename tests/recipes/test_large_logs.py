"""Arrays on disk, views of histories and their merging, against lists and dictionaries."""

import itertools
import random
import resource
import signal
import tracemalloc

import numpy as np
import pytest

from megatron_dynemb import TableError
from megatron_dynemb.recipes import baskets as baskets_module
from megatron_dynemb.recipes import disk_arrays, prefixes
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.hstu.evaluation import covisitation
from megatron_dynemb.recipes.merging import merged
from megatron_dynemb.recipes.prefixes import NEVER, Prefixes, baskets_before
from tests.recipes.test_baskets import listed


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(disk_arrays, "BLOCK_BYTES", 40)
    monkeypatch.setattr(disk_arrays, "_LARGE_BYTES", 1)
    monkeypatch.setattr(prefixes, "_BASKETS_AT_ONCE", 3)
    monkeypatch.setattr(prefixes, "_USERS_AT_ONCE", 2)


def random_events(seed, count):
    rng = random.Random(seed)
    return {(rng.randrange(-3, 4), rng.randrange(8), rng.randrange(5)) for _ in range(count)}


def grouped(events):
    users, seconds, items = np.array(sorted(events)).T
    return Baskets.from_events(users=users, baskets=seconds, seconds=seconds, items=items)


@pytest.mark.parametrize("seed", range(5))
def test_sorting_each_part_sorts_the_whole_stably(seed, small_blocks):
    keys = np.random.default_rng(seed).integers(-9, 9, 30 * seed)
    columns = keys, np.stack([np.arange(len(keys))] * 2, 1).astype(np.int16)
    parts = [*disk_arrays.partitioned(keys, disk_arrays.splitters_of(keys, 4), columns)]
    found = [row[1] for its_keys, rows in parts for row in rows[its_keys.argsort(kind="stable")]]
    assert found == keys.argsort(kind="stable").tolist() and (len(parts) > 1) == (seed > 0)


def test_files_of_arrays_are_numpys_own(tmp_path, small_blocks):
    arrays = {"a": np.arange(50), "b": np.ones((9, 3), np.float32), "empty": np.zeros(0, np.int8)}
    disk_arrays.save_npz(tmp_path / "ours.npz", arrays | {"absent": None})
    np.savez(tmp_path / "theirs.npz", **arrays)
    disk_arrays.save_folder(tmp_path, arrays)
    with np.load(tmp_path / "ours.npz") as ours, (tmp_path / "theirs.npz").open("rb") as theirs:
        for found in (dict(ours), disk_arrays.load_npz(theirs), disk_arrays.map_folder(tmp_path)):
            np.testing.assert_equal(found, arrays)


def test_a_full_disk_says_where_to_make_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 27, limits[1]))
    try:
        with pytest.raises(TableError, match="Set TMPDIR to a folder with room"):
            disk_arrays.Spool().write(1 << 25, np.zeros(1 << 16))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("seed", range(10))
def test_a_view_counts_only_its_baskets(seed, small_blocks):
    baskets = grouped(random_events(seed, 1 + 8 * seed))
    view, keys = Prefixes.whole(baskets).without_last(), np.arange(5)
    kept = [user[:-1] or user for user in listed(baskets)]
    flat = [(u, t, item) for u, user in enumerate(kept) for t, items in user for item in items]
    assert view.item_counts(keys).tolist() == [sum(e[2] == key for e in flat) for key in keys]
    latest = [max((t for _, t, item in flat if item == key), default=NEVER) for key in keys]
    assert view.item_times(keys).tolist() == latest
    assert view.repeats() == pytest.approx(1 - len({(u, i) for u, _, i in flat}) / len(flat))
    asked = [*itertools.product(range(baskets.num_users), range(-1, 10))]
    expected = [sum(t < second for t, _ in listed(baskets)[user]) for user, second in asked]
    assert baskets_before(baskets, *np.array(asked).T).tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_merged_histories_have_each_event_once_and_in_order(seed, small_blocks):
    old, new = random_events(seed, 1 + 3 * seed), random_events(-seed - 1, 12)
    learned = Prefixes.whole(grouped(old)).without_last()
    both, expected = merged(learned, grouped(new)), {}
    for is_new, events in enumerate([old, new - old]):
        for user, second, item in sorted(events):
            expected.setdefault(user, {}).setdefault((second, is_new), []).append(item)
    histories = [sorted(expected[user].items()) for user in sorted(expected)]
    assert listed(both.baskets) == [[(t, items) for (t, _), items in each] for each in histories]
    assert both.repeated == len(old & new)
    known = dict(zip(learned.baskets.user_keys, learned.lengths, strict=True))
    firsts = [[*(is_new for (_, is_new), _ in each), 1].index(1) for each in histories]
    limits = [known.get(user, 0) for user in sorted(expected)]
    assert both.learned.tolist() == [*map(min, firsts, limits)]


def test_memory_does_not_grow_with_the_events(monkeypatch):
    monkeypatch.setattr(disk_arrays, "BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(baskets_module, "_BLOCK_EVENTS", 1 << 12)
    monkeypatch.setattr(prefixes, "_BASKETS_AT_ONCE", 1 << 11)
    monkeypatch.setattr(covisitation, "_EVENTS_AT_ONCE", 1 << 9)

    def peak(events):
        users, seconds, items = np.random.default_rng(0).integers(500, size=(3, events))
        tracemalloc.start()
        try:
            baskets = Baskets.from_events(
                users=users, baskets=seconds, seconds=seconds, items=items
            )
            history = Prefixes.whole(merged(Prefixes.whole(baskets), grouped({(1, 2, 3)})).baskets)
            covisitation.CoVisitation.count(history.without_last(), np.arange(500))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(120_000) - peak(20_000) < 8 * 100_000  # what one array of the events would add
