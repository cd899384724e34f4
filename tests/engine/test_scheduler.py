"""The scheduler and the cache alone, with no device."""

import random
from collections import Counter

import pytest

from jaxir.engine.request import LogitsRequest, ScoreRequest
from jaxir.trace.plan import PageGroup
from tests.support.fake_device import CTX, WHOLE, Device, continuation, hashes

LAYERS = [
    (),
    (WHOLE,),
    (PageGroup("kv", 40, 0, False),),
    (PageGroup("kv", 8, 3, False), PageGroup("kv", 8, 3, False), WHOLE),
    (PageGroup("small", 1, 0, False), WHOLE),
]
LONG = {"ignore_eos": True}


def check_pages(device, sessions):
    """Each page is blank, only cached, or counted once for each sequence that has it."""
    sequences = {*sessions, *(each.sequence for each in device.roster.running + device.roster.waiting)}
    groups = device.plan.page_groups
    held = Counter(
        (groups[group].pool, page) for each in sequences for (group, _), page in each.pages.items()
    )
    assert held == {
        (name, page): n for name, pool in device.cache.pools.items() for page, n in pool.users.items()
    }
    for pool in device.cache.pools.values():
        assert sorted([*pool.users, *pool._unused, *pool._blank]) == list(range(pool._touched))
        assert pool._unused.keys() == pool.cached.keys() - pool.users.keys()
        assert pool._touched <= pool.capacity


def some_request(rng, device, texts, idle):
    """A request, and what says whether its result is right."""
    prompt = rng.choice(texts)[: rng.randint(1, 150)] + [rng.randrange(3)] * rng.choice([0, 1, 40])
    kind, count = rng.choice(["generate", "generate", "score", "session"]), rng.choice([1, 5, 30, 200])
    if kind == "score":
        endings = [rng.choice(texts)[: rng.randint(1, 30)] for _ in range(rng.randint(1, 3))]
        device.roster.add([request := ScoreRequest(prompt, endings)])
        sums = [sum(hashes(prompt + each)[len(prompt) - 1 : -1]) + sum(each) for each in endings]
        return request, lambda: [each.logprob for each in request.scores] == sums
    session = rng.choice(idle) if kind == "session" and idle else None
    if session:
        device.cache.truncate(session, rng.choice([rng.randint(0, len(session.ids)), len(session.ids)]) % 180)
        session.ids += prompt[: CTX - 1 - len(session.ids)]
        prompt = list(session.ids)
    if session and rng.random() < 0.5:
        device.roster.add([request := LogitsRequest(session, last := rng.randint(0, len(prompt)), 1)])
        return request, lambda: request.logits[:, 0].tolist() == hashes(prompt)[len(prompt) - last :]
    stops, expected = rng.choice([[], [[5]]]), continuation(prompt, count)
    expected = expected[: expected.index(5) + 1] if stops and 5 in expected else expected
    texts.append(prompt + expected)
    request = device.generate(session or prompt, count, rng.choice([None, None, 3, 6, 9]), stop=stops)
    return request, lambda: request.completion.tokens == expected


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 600))]
)
def test_every_request_ends_rightly_and_no_page_is_lost_or_shared_wrongly(seed):
    rng, groups = random.Random(seed), LAYERS[seed % len(LAYERS)]
    has_state, extra, slots = not groups or rng.random() < 0.3, rng.choice([0, 3, 30]), rng.choice([1, 3, 8])
    device = Device(groups, has_state, extra, slots, overlaps=rng.random() < 0.5, tiled=rng.random() < 0.3)
    device.scheduler.grammar_rows = 10
    sessions = [device.cache.session(evicts=True) for _ in range(2)]
    texts, checks = [[rng.randrange(20) for _ in range(150)] for _ in range(2)], {}
    for step in range(3_000):
        for _ in range(rng.choice([0, 0, 1, 3]) if step < 30 else 0):
            device.roster.tidy(waiting_too=True)
            busy = [each.sequence for each in checks if not each.finished]
            checks.update([some_request(rng, device, texts, [each for each in sessions if each not in busy])])
        if (live := [each for each in checks if not each.finished]) and rng.random() < 0.03:
            checks.pop(cancelled := rng.choice(live))
            cancelled.finished = True
        if rng.random() < 0.01:
            device.roster.reset()
            device.in_flight.clear()
        device.step()
        check_pages(device, sessions)
        if step >= 30 and not len(device.roster):
            break
    assert all(request.finished and is_right() for request, is_right in checks.items())
    for session in sessions:
        device.cache.truncate(session, 0)
    assert not any(pool.users for pool in device.cache.pools.values())


def steps_until(device, request, meanwhile=lambda: None):
    for count in range(200):
        if request.finished:
            return count
        meanwhile()
        device.step()
    raise AssertionError("it starves")


def test_one_call_takes_prompts_scoring_and_decoding_up_to_its_budget():
    device = Device(extra=30, slots=8)
    decoding = device.generate([1], 100, **LONG)
    device.step()
    device.roster.add([ScoreRequest([2] * 10, [[3] * 11])])
    for token in (4, 5, 6):
        device.generate([token] * 21, 1)
    device.step()
    batch = device.batches[-1]
    assert [each.stop - each.start for each in batch.prefills] == [20, 20, 20, 3]
    assert [each.request for each in batch.decodes] == [decoding]


@pytest.mark.parametrize("lacks", ["room for its grammar", "pages"])
def test_a_request_that_cannot_start_holds_nobody_up_and_does_not_starve(lacks):
    device = Device(extra=0 if lacks == "pages" else 30, slots=8)
    device.scheduler.grammar_rows = 10
    first = device.generate([1] * 40, 100, grammar=6, **LONG)
    device.step()
    large = device.generate([2] * 200, 2, grammar=9 if "grammar" in lacks else None, **LONG)
    for grammar in (None, 3):
        assert steps_until(device, device.generate([3, 4], 2, grammar, **LONG)) <= 2
    assert not first.finished
    assert large.cached_tokens is None

    def keep_busy():
        if len(device.roster) < 6:
            device.generate([len(device.batches) % 20], 60, grammar=3, **LONG)

    steps_until(device, first, keep_busy)
    assert steps_until(device, large, keep_busy) <= 6


def test_the_same_requests_give_the_same_batches_however_long_they_take(monkeypatch):
    def batches(seconds):
        device, real = Device(slots=3), Device._execute

        def timed(batch):
            outputs = real(device, batch)
            outputs.seconds = seconds()
            return outputs

        monkeypatch.setattr(device, "_execute", timed)
        requests = [device.generate([n] * (10 * n + 1), 90, **LONG) for n in range(9)]
        while not all(each.finished for each in requests):
            device.step()
        return [[(p.slot, p.start, p.stop) for p in each.prefills + each.decodes] for each in device.batches]

    assert batches(lambda: 1e-6) == batches(random.Random(0).random)
