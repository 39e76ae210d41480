from hypothesis import given, settings
from hypothesis import strategies as st

from moemesh.engine.scheduler import Scheduler, Sequence

PAGE_SIZE, PAGES = 4, 6
# The step at which it arrives, its prompt length, its new tokens, and the step at which it is cancelled.
request = st.tuples(st.integers(0, 10), st.integers(1, 12), st.integers(0, 12), st.none() | st.integers(0, 30))


def next_token(context):
    return hash(tuple(context)) % 1000


class FakeDevice:
    """Keeps tokens in pages as the cache does, so a page or a seat that is mixed up changes the output."""

    def __init__(self):
        self.places, self.last_tokens = {}, {}

    def run(self, chunk):
        sequence = chunk.sequence
        places = [(sequence.pages[i // PAGE_SIZE], i % PAGE_SIZE) for i in range(chunk.stop)]
        tokens = sequence.tokens[chunk.start : chunk.stop] or [self.last_tokens[sequence.seat]]
        self.places.update(zip(places[chunk.start :], tokens, strict=True))
        self.last_tokens[sequence.seat] = next_token(self.places[place] for place in places)
        return self.last_tokens[sequence.seat]


@settings(max_examples=400)
@given(st.lists(request, max_size=12), st.integers(1, 3), st.integers(1, 4), st.integers(4, 9))
def test_every_request_gets_the_tokens_that_it_would_get_alone(requests, rows, seats, step_tokens):
    scheduler = Scheduler(rows=rows, pages=PAGES, page_size=PAGE_SIZE, seats=seats, step_tokens=step_tokens)
    devices, in_flight = [FakeDevice() for _ in range(rows)], []
    sequences = [Sequence([i] * prompt, prompt + new) for i, (_, prompt, new, _) in enumerate(requests)]
    for clock in range(400):
        for sequence, (arrival, _, _, cancel) in zip(sequences, requests, strict=True):
            if clock == arrival:
                scheduler.add(sequence)
            if clock == cancel:
                scheduler.remove(sequence)
        step = scheduler.schedule()
        scheduler.check_integrity()
        assert all(sum(chunk.stop - chunk.start for chunk in chunks) <= step_tokens for chunks in step)
        launched = [(c, device.run(c)) for device, chunks in zip(devices, step, strict=True) for c in chunks]
        for chunk, token in in_flight:
            if chunk.samples and chunk.sequence in scheduler:
                scheduler.record(chunk.sequence, token)
            if chunk.stop + chunk.samples == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)
        in_flight = launched

    assert scheduler.is_idle
    for sequence, (_, prompt, new, cancel) in zip(sequences, requests, strict=True):
        assert cancel is not None or len(sequence.tokens) == prompt + new
        assert all(sequence.tokens[i] == next_token(sequence.tokens[:i]) for i in range(prompt, len(sequence.tokens)))


def test_a_long_prefill_does_not_hold_up_decodes():
    scheduler = Scheduler(rows=1, pages=100, page_size=4, seats=4, step_tokens=8)
    short, long = Sequence([0], 50), Sequence([0] * 100, 101)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(5):
        (chunks,) = scheduler.schedule()
        assert [(chunk.sequence, chunk.stop - chunk.start) for chunk in chunks] == [(short, 1), (long, 7)]
        scheduler.record(short, 0)


def test_sequences_are_spread_over_the_rows():
    scheduler = Scheduler(rows=3, pages=100, page_size=4, seats=4, step_tokens=8)
    for _ in range(6):
        scheduler.add(Sequence([0], 2))
    assert [len(chunks) for chunks in scheduler.schedule()] == [2, 2, 2]
