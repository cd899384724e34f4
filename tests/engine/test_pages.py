"""Sharing, copying and eviction, on a stand-in for the pool that holds each cell's whole prefix."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxir.engine.context import Context, Private
from jaxir.engine.pages import Pages
from jaxir.ops.cache import PAGE

CTX = 5 * PAGE
PLAN = SimpleNamespace(
    document=SimpleNamespace(slots={}),
    masks={"causal"},
    recurrent={},
    routes_depth=False,
    state_tokens=0,
    vocab=9,
)
ACTIONS = st.tuples(
    st.sampled_from(["run", "run", "cut", "release"]),
    st.integers(0, 3),
    st.integers(1, 70),
    st.integers(0, 1),
)


@settings(max_examples=150)
@given(st.integers(5, 12), st.lists(ACTIONS, max_size=40))
def test_a_sequence_always_reads_its_own_prefix_and_no_page_is_lost(capacity, actions):
    pool = np.full((capacity, PAGE), None)
    pages = Pages(capacity, 0, lambda source, target: pool.__setitem__(target, pool[source]))
    contexts = [Context(PLAN, CTX, Private({}, None), True, True) for _ in range(4)]
    for action, which, count, token in actions:
        context = contexts[which]
        if action == "run":
            context.append([token] * min(count, CTX - context.length))
            pages.recall(context, context.length - 1)
            pages.reserve({context: context.length})
            for cell in range(context.held, context.length):
                pool[context.table[0, cell // PAGE], cell % PAGE] = context.ids[: cell + 1].tobytes()
            context.advance(context.length, context.private)
            pages.remember(context)
        elif action == "cut":
            context.truncate(max(context.length - count, 0))
        else:
            pages.release(context)
            context.truncate(0)
        for each in contexts:
            held = pool[each.table[0]].ravel()[: each.held]
            assert held.tolist() == [each.ids[: cell + 1].tobytes() for cell in range(each.held)]
    for context in contexts:
        pages.release(context)
    assert pages.free == capacity == pages.cached + len(set(pages._blank)) == pages.cached + len(pages._blank)
