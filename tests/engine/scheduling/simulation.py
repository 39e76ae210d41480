"""The engine's loop around a scheduler, with devices that keep tokens where real ones keep keys and states."""

from collections import Counter
from typing import NamedTuple

from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.scheduling.sequences import Chunk, Sequence

PAGE_SIZE = 4


class Batchable(Sequence):
    can_join_decode_batch = True


class Guessing(Sequence):
    most_guesses = 6


class BatchableGuessing(Batchable):
    most_guesses = 3


def as_chunks(batch):
    decodes = batch.decodes
    chunks = []
    for column, sequence in enumerate(decodes.sequences):
        position = int(decodes.positions[column])
        assert decodes.request_slots[column] == sequence.request_slot
        assert decodes.pages[column] == sequence.pages[position // PAGE_SIZE]
        if sequence.window_pages:
            assert decodes.window_pages[column] == sequence.window_pages[position // PAGE_SIZE]
        chunks.append(Chunk(sequence, position, position + 1, True))
    return chunks + batch.chunks


def next_token(namespace, context):
    return hash((namespace, *context)) % 1000


def guess(namespace, context, count):
    """Some of them are wrong."""
    tokens = list(context)
    for _ in range(count):
        tokens.append(next_token(namespace, tokens) + (tokens[-1] % 5 == 0))
    return tokens[len(context) :]


class FakePages:
    """One pool of pages, with its page table."""

    def __init__(self):
        self.places = {}
        self.tables = {}

    def write(self, request_slot, pages, position, entry):
        index, offset = divmod(position, PAGE_SIZE)
        self.tables.setdefault(request_slot, {})[index] = pages[index]
        self.places[pages[index], offset] = entry

    def read(self, request_slot, position):
        index, offset = divmod(position, PAGE_SIZE)
        return self.places[self.tables[request_slot][index], offset]


class Entry(NamedTuple):
    """A chunk as the devices have run it."""

    chunk: Chunk
    request_slot: int
    context: tuple  # the namespace, and every token up to its last
    sampled: int


class FakeDevice:
    """Like a key, an entry depends on all that came before it: it is the namespace and every token so far."""

    def __init__(self, is_recurrent, window):
        self.is_recurrent = is_recurrent
        self.window = window
        self.full = FakePages()
        self.windowed = FakePages()
        self.states = {}
        self.last_tokens = {}
        self.kept = {}
        self.guesses = {}

    def forward(self, copies, chunks):
        """Returns an `Entry` for each chunk. All chunks write before any reads, as in a layer."""
        for source, target, pages, window_pages in copies:
            self.full.tables[target] = dict(enumerate(pages))
            self.windowed.tables[target] = dict(enumerate(window_pages))
            self.states[target] = self.states.get(source)
        contexts = [self._write(chunk) for chunk in chunks]
        return [self._read(chunk, context) for chunk, context in zip(chunks, contexts, strict=True)]

    def accept(self, entries):
        """Ends each run at its last kept entry, and drafts. Returns the new guesses of each request slot."""
        last_kept = {}
        for entry in entries:
            offset = entry.chunk.offset
            before = last_kept.get(entry.request_slot)
            follows = before and before.chunk.offset == offset - 1 and before.sampled == entry.context[-1]
            if not offset or (follows and offset <= len(entry.chunk.run.guesses)):
                last_kept[entry.request_slot] = entry

        for request_slot, (chunk, _, context, sampled) in last_kept.items():
            self.states[request_slot] = context
            self.last_tokens[request_slot] = sampled
            self.kept[request_slot] = chunk.offset
            if chunk.run and chunk.run.depth:
                self.guesses[request_slot] = guess(context[0], [*context[1:], sampled], chunk.run.depth)
        return dict(self.guesses)

    def _write(self, chunk):
        sequence = chunk.sequence
        request_slot = sequence.request_slot
        run = chunk.run
        start = chunk.start + (self.kept[request_slot] if run and run.slack else 0)
        assert start <= chunk.start + (run.slack if run else 0)
        context = self.full.read(request_slot, start - 1) if start else (sequence.cache_namespace,)
        assert not (self.is_recurrent and start) or chunk.offset or self.states[request_slot] == context

        tokens = sequence.tokens[chunk.start : chunk.stop]
        if chunk.offset:
            tokens = [(sequence.drafts or self.guesses[request_slot])[chunk.offset - 1]]
        for position, token in enumerate(tokens or [self.last_tokens[request_slot]], start):
            context = (*context, token)
            self.full.write(request_slot, sequence.pages, position, context)
            if self.window:
                self.windowed.write(request_slot, sequence.window_pages, position, context)

        written_by_drafter = len(context) - 1 + (run.depth if run else 0)
        assert written_by_drafter <= min(len(sequence.pages) * PAGE_SIZE, sequence.max_length)
        return context

    def _read(self, chunk, context):
        """Asserts that every token that one of the chunk's queries sees is where the tables say."""
        request_slot = chunk.sequence.request_slot
        namespace, *tokens = context
        assert namespace == chunk.sequence.cache_namespace
        start = len(tokens) - (chunk.stop - chunk.start)
        for position in range(len(tokens)):
            assert self.full.read(request_slot, position) == context[: position + 2]
            if self.window and position > start - self.window:
                assert self.windowed.read(request_slot, position) == context[: position + 2]
        return Entry(chunk, request_slot, context, next_token(namespace, tokens))


class Simulation:
    """Takes the scheduler's own arguments. Until `set_depth` is called, the guesses are the host's."""

    def __init__(self, *, rows=1, saved_states=0, window=None, **sizes):
        self.scheduler = Scheduler(rows=rows, page_size=PAGE_SIZE, saved_states=saved_states, window=window, **sizes)
        self.ends_reply = lambda sequence: False  # as a stop string does, which the host cannot foresee
        self.counts = Counter()
        self._devices = [FakeDevice(saved_states > 0, window) for _ in range(rows)]
        self._has_drafter = False
        self._in_flight = []

    def set_depth(self, depth):
        self._has_drafter = True
        for row in self.scheduler.rows:
            row.set_depth(depth)

    def step(self):
        """Launches a step, reads the one before, and then ends the new one's runs."""
        scheduler = self.scheduler
        step = [as_chunks(batch) for batch in scheduler.schedule()]
        scheduler.check_integrity()
        launched = []
        for row, device, copies, chunks in zip(scheduler.rows, self._devices, scheduler.copies, step, strict=True):
            assert sum(chunk.stop - chunk.start for chunk in chunks) <= scheduler.step_tokens
            assert len(chunks) <= row.runs.entries
            launched.append(device.forward(copies, chunks))

        for entries, guesses in self._in_flight:
            self._read(entries, guesses)
        self._in_flight = []
        for device, entries in zip(self._devices, launched, strict=True):
            self._settle(entries)
            self._in_flight.append((entries, device.accept(entries)))

    def run(self, *prompts, new=1):
        """Runs prompts together, until each has ended its reply of `new` tokens as with an end token."""
        sequences = [Batchable(list(prompt), 10**6) for prompt in prompts]
        for sequence in sequences:
            self.scheduler.add(sequence)
        for _ in range(5000):
            self.step()
            for sequence, prompt in zip(sequences, prompts, strict=True):
                if len(sequence.tokens) == len(prompt) + new:
                    self.scheduler.remove(sequence)
            if not self.scheduler.sequences:
                return sequences
        raise AssertionError("the scheduler is stuck")

    def _settle(self, entries):
        for chunk, _, context, _ in entries:
            run = chunk.run
            if run is None:
                continue
            if not chunk.offset:
                run.settle([] if chunk.sequence.is_finished else run.proposed)
            chunk.settle()
            assert chunk.sequence.is_finished or chunk.stop == len(context) - 1

    def _read(self, entries, guesses):
        for index, (chunk, request_slot, _, token) in enumerate(entries):
            sequence = chunk.sequence
            run = chunk.run
            if sequence.is_finished or (chunk.offset and chunk.offset > run.kept):
                continue
            if chunk.offset:
                sequence.keep_guess()
            elif run:
                run.judge([entry.sampled for entry in entries[index:]])
                sequence.device_drafts = guesses[request_slot] if run.depth else []
                self.counts.update(kept=run.kept, rejected=run.count - run.kept, unsure_runs=run.slack > 0)

            if chunk.samples:
                sequence.append_token(token)
                if not self._has_drafter and not sequence.can_join_decode_batch:
                    sequence.drafts = guess(sequence.cache_namespace, sequence.tokens, token % 4)
            if chunk.stop + chunk.samples == sequence.max_length or (chunk.samples and self.ends_reply(sequence)):
                self.counts.update(stops_inside_a_run=sequence.guesses_in_flight > 0)
                self.scheduler.remove(sequence)
