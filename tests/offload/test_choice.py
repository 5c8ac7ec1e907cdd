"""The cache's logic, on its twin, against rules that are written apart from it."""

import pytest
import torch

from moefp8.offload import budget, twins

pytest.importorskip("hypothesis")
from hypothesis import given
from hypothesis import strategies as st


@st.composite
def histories(draw):
    experts = draw(st.integers(2, 20))
    slots = draw(st.integers(1, experts - 1))
    ids = st.lists(st.integers(-2, experts + 1) | st.just(2**32 + 1), max_size=12)
    calls = draw(st.lists(st.tuples(ids, st.sampled_from([False] * 5 + [True])), max_size=15))
    return experts, slots, draw(st.integers(0, slots)), calls


@given(histories())
def test_each_id_finds_its_expert_and_nothing_is_copied_or_dropped_in_vain(history):
    experts, slots, kept, calls = history
    places, scores = torch.arange(experts).int(), torch.zeros(experts).int()
    counts, expected = torch.zeros(2).long(), [0, 0]
    host, rows = torch.arange(kept, experts)[:, None], torch.arange(slots)[:, None]
    for ids, every in calls:
        before = set(rows.flatten().tolist())
        needed = {e for e in range(experts) if every or e in ids}
        choice = twins.choose(torch.tensor(ids).long(), places, scores, counts, kept, slots, every)
        end = experts if every else min(experts, kept + len(ids))
        staged = torch.full((max(0, end - slots), 1), -1)
        twins.copy(host, kept, choice.wanted[:slots], rows)
        twins.copy(host, kept, choice.wanted[slots:end], staged)

        found, after = torch.cat([rows, staged]).flatten().tolist(), set(rows.flatten().tolist())
        for e, place in zip(ids, choice.places.tolist(), strict=True):
            assert found[place] == choice.order[place] == e if e in needed else place == -1
        assert found[:kept] == list(range(kept)) and len(after) == slots
        assert sorted(choice.wanted[choice.wanted >= 0].tolist()) == sorted(needed - before)
        idle = after - needed - set(range(kept))
        assert not (before - after) & needed and not (idle and needed - after)
        assert all(scores[gone] <= scores[e] for gone in before - after for e in idle)
        if not every:
            expected = [expected[0] + len(needed), expected[1] + len(needed - before)]
        assert counts.tolist() == expected


def test_a_score_leaves_room_for_a_place():
    places, scores = torch.arange(2).int(), torch.zeros(2).int()
    for _ in range(300):
        twins.choose(torch.tensor([0]), places, scores, torch.zeros(2).long(), 0, 1, False)
    assert twins.USE < scores[0] < 2 ** (31 - twins.PLACE_BITS) - 1


@given(
    st.lists(st.tuples(st.integers(1, 40), st.sampled_from([900, 1024])), min_size=1, max_size=5),
    st.integers(1, 6),
    st.floats(0, 1.1),
    st.floats(0.3, 1.1),
)
def test_a_plan_keeps_within_both_memories(layers, top_k, on_gpu, on_host):
    needs = [budget.Need(experts, 1024, experts * size, 7) for experts, size in layers]
    total = sum(need.whole + 7 for need in needs)
    gpu, host = int(on_gpu * total), int(on_host * total)
    try:
        plan = budget.plan(needs, top_k, gpu, host, "gpu_memory")
    except ValueError as error:
        if "host memory" in str(error):
            assert host < sum(need.experts * 1024 for need in needs)
        else:
            assert gpu < min(total, (len(needs) * top_k + 1) * 1031)
    else:
        moving = [need for need in needs if need.experts > plan.slots]
        staying = sum(need.whole for need in needs if need.experts <= plan.slots)
        rows = plan.slots * len(moving) + plan.staged
        assert plan.gpu == staying + 1024 * rows + 7 * len(needs) <= gpu
        assert plan.host == sum(1024 * (need.experts - plan.kept) for need in moving) <= host
        assert bool(moving) == bool(plan.staged) == (gpu < total)
        assert not (moving and plan.kept) or plan.host + 1024 * len(moving) > host
