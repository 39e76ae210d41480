from operator import attrgetter

from hypothesis import given, settings
from hypothesis import strategies as st

from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.scheduling.sequences import Chunk, Sequence

PAGE_SIZE = 4
PAGES = 6
# The step at which it arrives, its prompt, its new tokens, the step at which it is cancelled, and its namespace.
prompt = st.builds(
    lambda same, own: [0] * same + own, st.integers(0, 10), st.lists(st.integers(0, 1), min_size=1, max_size=2)
)
request = st.tuples(
    st.integers(0, 20), prompt, st.integers(0, 12), st.none() | st.integers(0, 30), st.sampled_from([0, 0, 1, None])
)


class Batchable(Sequence):
    can_join_decode_batch = True


def as_chunks(batch):
    decodes = batch.decodes
    chunks = []
    for sequence, request_slot, position, page in zip(
        *attrgetter("sequences", "request_slots", "positions", "pages")(decodes), strict=True
    ):
        assert (request_slot, page) == (sequence.request_slot, sequence.pages[position // PAGE_SIZE])
        chunks.append(Chunk(sequence, int(position), int(position) + 1, True))
    return chunks + batch.chunks


def next_token(namespace, context):
    return hash((namespace, *context)) % 1000


def guesses(sequence):
    """Up to three, of which some are wrong."""
    tokens = list(sequence.tokens)
    for _ in range(tokens[-1] % 4):
        tokens.append(next_token(sequence.cache_namespace, tokens) + (tokens[-1] % 5 == 0))
    return tokens[len(sequence.tokens) :]


class FakeDevice:
    """Keeps tokens in pages and request slots as the cache does, so one that is mixed up changes the output."""

    def __init__(self, is_recurrent):
        self.places = {}
        self.page_tables = {}
        self.states = {}
        self.last_tokens = {}
        self.is_recurrent = is_recurrent

    def run(self, copies, chunks):
        for source, target, pages in copies:
            self.page_tables[target] = dict(enumerate(pages))
            self.states[target] = self.states.get(source)
        for sequence, start, stop, draft in map(attrgetter("sequence", "start", "stop", "draft"), chunks):
            tokens = sequence.tokens[start:stop] or [
                self.last_tokens[sequence.request_slot] if draft is None else draft
            ]
            for position, token in zip(range(start, stop), tokens, strict=True):
                page = sequence.pages[position // PAGE_SIZE]
                self.page_tables.setdefault(sequence.request_slot, {})[position // PAGE_SIZE] = page
                self.places[page, position % PAGE_SIZE] = sequence.cache_namespace, token
            if self.is_recurrent:
                self.states[sequence.request_slot] = [*(self.states[sequence.request_slot] if start else []), *tokens]
        results = []
        for chunk in chunks:
            sequence = chunk.sequence
            stop = chunk.stop
            table = self.page_tables[sequence.request_slot]
            namespaces, context = zip(
                *(self.places[table[i // PAGE_SIZE], i % PAGE_SIZE] for i in range(stop)), strict=True
            )
            assert set(namespaces) == {sequence.cache_namespace}
            assert not self.is_recurrent or self.states[sequence.request_slot] == list(context)
            self.last_tokens[sequence.request_slot] = next_token(sequence.cache_namespace, context)
            results.append((chunk, self.last_tokens[sequence.request_slot]))
        return results


@settings(max_examples=600)
@given(st.lists(request, max_size=12), st.integers(1, 3), st.integers(1, 4), st.integers(4, 9), st.integers(0, 2))
def test_every_request_gets_the_tokens_that_it_would_get_alone(
    requests, rows, request_slots, step_tokens, saved_states
):
    sizes = {"pages": PAGES, "page_size": PAGE_SIZE, "step_tokens": step_tokens, "saved_states": saved_states}
    scheduler = Scheduler(rows=rows, request_slots=request_slots, **sizes)
    devices = [FakeDevice(saved_states) for _ in range(rows)]
    in_flight = []
    kinds = [Sequence if new in (5, 7, 10, 12) else Batchable for _, _, new, _, _ in requests]
    sequences = [
        kind(list(prompt), len(prompt) + new) for kind, (_, prompt, new, _, _) in zip(kinds, requests, strict=True)
    ]
    for clock in range(500):
        for sequence, (arrival, _, new, cancel, namespace) in zip(sequences, requests, strict=True):
            if clock == arrival:
                sequence.cache_namespace = namespace
                sequence.runs_ahead = new != 5
                scheduler.add(sequence)
            if clock == cancel:
                scheduler.remove(sequence)
        if clock == 15:
            scheduler.flush_prefixes()
        if clock > 20 and not scheduler.sequences:
            break
        step = [as_chunks(batch) for batch in scheduler.schedule()]
        scheduler.check_integrity()
        assert all(sum(chunk.stop - chunk.start for chunk in chunks) <= step_tokens for chunks in step)
        runs = zip(devices, scheduler.rows, step, strict=True)
        launched = [result for device, row, chunks in runs for result in device.run(row.copies, chunks)]
        for chunk, token in in_flight:
            if chunk.sequence not in scheduler or (chunk.draft is not None and not scheduler.verify_draft(chunk)):
                continue
            if chunk.samples:
                chunk.sequence.append_token(token)
                chunk.sequence.drafts = (
                    [] if saved_states or chunk.sequence.can_join_decode_batch else guesses(chunk.sequence)
                )
            if chunk.stop + chunk.samples == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)
        in_flight = launched

    assert not scheduler.sequences and all(row.pages.available == PAGES for row in scheduler.rows)
    for sequence, (_, prompt, new, cancel, namespace) in zip(sequences, requests, strict=True):
        tokens = sequence.tokens
        assert cancel is not None or len(tokens) == len(prompt) + new
        assert all(tokens[i] == next_token(namespace, tokens[:i]) for i in range(len(prompt), len(tokens)))


def test_a_request_goes_to_the_row_that_holds_its_prefix_unless_that_is_crowded():
    scheduler = Scheduler(rows=2, pages=500, page_size=4, request_slots=9, step_tokens=999)
    for sequence in [Sequence([1] * 9, 999), *(Sequence([2] * 200 + [n], 999) for n in range(6))]:
        scheduler.add(sequence)
    other_row, its_row = ([chunk.start for chunk in batch.chunks] for batch in scheduler.schedule())
    assert (other_row, its_row) == ([0, 0], [0, 200, 200, 200, 200])


def test_a_long_prefill_does_not_hold_up_decodes():
    scheduler = Scheduler(rows=1, pages=100, page_size=4, request_slots=4, step_tokens=8)
    short = Batchable([0], 50)
    long = Batchable([0] * 100, 101)
    scheduler.add(short)
    scheduler.add(long)
    for _ in range(5):
        (chunks,) = map(as_chunks, scheduler.schedule())
        assert [(chunk.sequence, chunk.stop - chunk.start) for chunk in chunks] == [(short, 1), (long, 7)]
        short.append_token(0)


def test_sequences_are_spread_over_the_rows():
    scheduler = Scheduler(rows=3, pages=100, page_size=4, request_slots=4, step_tokens=8)
    for _ in range(6):
        scheduler.add(Sequence([0], 2))
    assert [batch.token_count for batch in scheduler.schedule()] == [2, 2, 2]


def test_a_sequence_that_may_not_start_keeps_its_place_and_holds_up_nobody():
    scheduler = Scheduler(rows=1, pages=100, page_size=4, request_slots=4, step_tokens=8)
    barred, held, free = (Sequence([token] * 2, 9) for token in range(3))
    held.is_held = True
    for sequence in (barred, held, free):
        scheduler.add(sequence)
    (batch,) = scheduler.schedule(lambda sequence: sequence is not barred)
    assert (batch.sequences, list(scheduler.waiting)) == ([free], [barred, held])
    assert scheduler.prompt_tokens == 2  # or a long queue would lower the share of cached tokens
