from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labelmill.pipeline.sampling import Stream, shuffled, step_slots, worker_slots
from scipy.stats import chisquare


@given(st.integers(1, 300), st.integers(0, 2**40), st.integers(0, 5))
def test_each_pass_holds_every_item_once(size, seed, epoch):
    assert sorted(shuffled(epoch * size + n, size, (seed,)) for n in range(size)) == list(range(size))


def test_passes_and_seeds_differ_and_every_place_is_as_likely():
    passes = {
        tuple(shuffled(epoch * 50 + n, 50, (seed,)) for n in range(50)) for epoch in range(4) for seed in range(4)
    }
    assert len(passes) == 16
    firsts = Counter(shuffled(epoch * 7, 7, (0,)) for epoch in range(7000))
    assert chisquare(list(firsts.values())).pvalue > 0.001


def test_a_huge_pool_needs_no_table():
    drawn = {shuffled(position, 10**8, (0,)) for position in range(10**7, 10**7 + 1000)}
    assert len(drawn) == 1000
    assert 0.45e8 < sum(drawn) / 1000 < 0.55e8


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4),
    st.booleans(),
    st.integers(0, 200),
)
def test_distinct_counts_what_was_drawn(pools, weighted, draws):
    sizes, weights = zip(*pools, strict=True)
    stream = Stream(sizes, weights if weighted else None, (3,))
    drawn = [stream[position] for position in range(draws)]
    assert all(0 <= row < sizes[source] for source, row in drawn)
    assert stream.distinct(draws) == len(set(drawn))


def test_weights_hold_in_every_stretch():
    stream = Stream([5, 1000], [3, 1], (0,))
    for start in (0, 13, 10**9):
        assert sum(stream[start + n][0] == 0 for n in range(40)) == pytest.approx(30, abs=1)


@given(st.integers(1, 20), st.integers(2, 4), st.data())
def test_workers_share_out_whole_groups(groups, group, data):
    workers = data.draw(st.integers(1, groups))
    shares = [worker_slots(groups * group, group, rank, workers) for rank in range(workers)]
    assert [slot for share in shares for slot in share] == list(range(groups * group))
    assert all(len(share) and len(share) % group == 0 for share in shares)
    assert max(map(len, shares)) - min(map(len, shares)) <= group


@given(st.integers(1, 12), st.sampled_from([0, 1, 2, 1.5, 3]), st.integers(1, 6))
def test_workers_share_out_both_streams_and_know_the_fewest_groups_that_any_holds(groups, ratio, workers):
    counts = (2 * int(groups * (ratio or 2)), 2 * groups * bool(ratio))
    by_worker = [step_slots(*counts, 2, rank, workers) for rank in range(workers)]
    for count, stream in zip(counts, zip(*by_worker, strict=True), strict=True):
        assert [slot for slots in stream for slot in slots.own] == list(range(count))
        assert {slots.fewest_groups for slots in stream} == {min(len(slots.own) for slots in stream) // 2}
