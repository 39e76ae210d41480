"""One data row of the mesh: the sequences that run in it, with their pages and request slots.

The scheduler decides who runs. A row gives those sequences their pages and request slots, and takes them back.
"""

from moemesh.engine.cache.page_pool import Allocation, PagePool
from moemesh.engine.cache.prefix_cache import RadixNode
from moemesh.engine.cache.window_pool import WindowPool
from moemesh.engine.scheduling.decode_batch import DecodeBatch
from moemesh.engine.scheduling.guessing import RunPlanner
from moemesh.engine.scheduling.request_slots import RequestSlotCopy, RequestSlots
from moemesh.engine.scheduling.resuming import PrefixMatch, ResumePoints
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, Chunk, RowBatch, Sequence


class DataRow[S: Sequence]:
    """A sequence stays in one row while it runs, because its cache is on that row's devices.

    It gets the full pages for all its present tokens at once, but window pages only for the chunk that runs.

    Args:
        max_running: the sequences that can run at once.
        saved_states: further request slots, so that some are always left for the recurrent states of cached prefixes.
            Only a model with recurrent layers has any.
        windows: the pool of a model that has windowed layers.
    """

    def __init__(
        self, pages: int, page_size: int, max_running: int, saved_states: int, windows: WindowPool | None
    ) -> None:
        self.pages = PagePool(pages, page_size, on_removal=self._forget)
        self.windows = windows
        self.request_slots = RequestSlots(max_running + saved_states)
        self.running: dict[S, Allocation] = {}  # oldest first
        # Those of `running` that only decode.
        self.decode_batch = DecodeBatch[S](self.request_slots.count, page_size, has_window=windows is not None)
        self.runs = RunPlanner(self.pages, windows, self.running, entries=max_running)
        self._page_size = page_size
        self._max_running = max_running
        self._is_recurrent = saved_states > 0
        self._resume_points = ResumePoints(self.pages.prefix_cache, windows, self._is_recurrent, page_size)
        self._to_slide: list[S] = []  # those whose windows a chunk of the last step moved on

    @property
    def is_full(self) -> bool:
        return len(self.running) == self._max_running

    def begin_step(self) -> None:
        """Starts scheduling a step."""
        self.request_slots.begin_step()
        moved = [sequence for sequence in dict.fromkeys(self._to_slide) if sequence in self.running]
        self._to_slide = [sequence for sequence in moved if sequence.guesses_in_flight]  # these may move on further
        for sequence in moved:
            self.slide_window(sequence, sequence.computed_tokens)

    def set_depth(self, depth: int) -> None:
        """Has a drafter on the devices guess up to so many tokens for each sequence, from the next step on."""
        was_guessing = bool(self.runs.depth)
        self.runs.depth = depth
        if depth and not was_guessing:
            for sequence in self.decode_batch.members.copy():
                if sequence.most_guesses:
                    self.decode_batch.leave(sequence)

    def extend_decodes(self) -> None:
        """Gives a new page to each member of the decode batch that has filled its last one.

        A member leaves the batch instead if it has reached its `max_length`, or if no page is available.
        """
        for sequence, position in self.decode_batch.at_limit():
            allocation = self.running[sequence]
            lacking = self._pages_lacking(sequence, position + 1)
            has_page = lacking <= self.pages.available
            if self.windows is not None:
                self.slide_window(sequence, position)
                has_page = has_page and position < self.windows.reach(allocation)

            if position + 1 < sequence.max_length and has_page:
                self.pages.extend(allocation, lacking)
                if self.windows is not None:
                    self.windows.extend(allocation, position + 1)
                self.decode_batch.use_page(sequence, position // self._page_size)
            else:
                self.decode_batch.leave(sequence)

    def slide_window(self, sequence: S, position: int) -> None:
        """Takes back a running sequence's window pages that its queries from `position` on do not see."""
        if self.windows is not None:
            allocation = self.running[sequence]
            self.pages.publish(allocation, sequence.tokens, position)  # a window page is cached only in a node
            self.windows.slide(allocation, position)

    def lacks_pages(self, sequence: S) -> bool:
        """Whether a running sequence can go on only if another gives up its pages."""
        if sequence.length > (len(sequence.pages) + self.pages.available) * self._page_size:
            return True
        return self.windows is not None and self.windows.reach(self.running[sequence]) <= sequence.computed_tokens

    def look_up(self, sequence: S) -> PrefixMatch:
        """What the prefix cache has of a waiting sequence."""
        path = self.pages.prefix_cache.match(sequence.cache_namespace, sequence.tokens)
        return self._resume_points.latest(sequence, path)

    def match(self, sequence: S) -> PrefixMatch | None:
        """As `look_up`, but returns None if the row has too few pages for the rest of the sequence."""
        path = self.pages.prefix_cache.match(sequence.cache_namespace, sequence.tokens)
        shared_with_running = sum(node.users > 0 for node in path)
        needed = self._pages_lacking(sequence, sequence.length) - shared_with_running
        spare = len(self.running)  # a page for each running sequence keeps a newcomer from being preempted at once
        if needed + spare > self.pages.available:
            return None

        match = self._resume_points.latest(sequence, path)
        if self.windows is not None:
            needed = self.windows.pages_to_start(match.path, match.cached_tokens, sequence.length)
            if needed + spare > self.windows.available:
                return None
        return match

    def has_room_for(self, sequence: S) -> bool:
        return not self.is_full and self.match(sequence) is not None

    def may_fit_without(self, sequence: S, leaving: list[S]) -> bool:
        """Whether a waiting sequence could fit if these running ones left, and none of their pages were shared."""
        path = self.pages.prefix_cache.match(sequence.cache_namespace, sequence.tokens)
        needed = self._pages_lacking(sequence, sequence.length) - sum(node.users > 0 for node in path)
        spare = len(self.running) - len(leaving)
        return needed + spare <= self.pages.available + sum(len(other.pages) for other in leaving)

    def admit(self, sequence: S, match: PrefixMatch) -> bool:
        """Gives a sequence a request slot and its cached pages.

        Returns False instead if the state that it would resume from is saved only after this step.
        """
        source: int | None = NO_REQUEST_SLOT
        if self._is_recurrent and match.cached_tokens:
            last_node = match.path[(match.cached_tokens - 1) // self._page_size]
            source = self.request_slots.use_state(last_node)
        if source is None:
            return False

        allocation = self.pages.allocate(sequence.cache_namespace, match.path)
        self.running[sequence] = allocation
        sequence.pages = allocation.pages  # the same lists, which grow with the allocation
        sequence.window_pages = allocation.window_pages
        sequence.request_slot = self.request_slots.take()
        sequence.computed_tokens = match.cached_tokens
        sequence.save_points = self._resume_points.likely(sequence, match)

        if self.windows is not None:
            self.windows.resume(allocation, match.cached_tokens)
            self.windows.keep(allocation.path, match.cached_tokens)
        if match.cached_tokens:
            copy = RequestSlotCopy(source, sequence.request_slot, list(sequence.pages), list(sequence.window_pages))
            self.request_slots.copies.append(copy)
        if match.ends_in_partial_page:
            self.pages.own_partial_page(allocation)
        return True

    def take_chunk(self, sequence: S, budget: int) -> Chunk[S]:
        """Schedules up to `budget` of a sequence's next tokens. It must not lack pages."""
        allocation = self.running[sequence]
        length = sequence.length
        if length > len(allocation.pages) * self._page_size:
            self.pages.extend(allocation, self._pages_lacking(sequence, length))

        start = sequence.computed_tokens
        stop = min(length, start + budget)
        if sequence.save_points and self._is_recurrent:
            stop = min(stop, sequence.save_points[0])  # a state exists only at the end of a chunk
        if self.windows is not None:
            stop = min(stop, self.windows.reach(allocation))
            self.windows.extend(allocation, stop)
            self._to_slide.append(sequence)
        sequence.computed_tokens = stop

        if stop - start > 1 or sequence.save_points:
            self._publish_chunk(sequence)

        samples = stop == length and length < sequence.max_length
        if samples:
            sequence.tokens_in_flight += 1
        return Chunk(sequence, start, stop, samples)

    def finish_batch(self, batch: RowBatch[S], budget: int) -> None:
        """Adds guesses to a batch that has all its chunks. Sequences that will only decode join the decode batch."""
        self.runs.add_runs(batch, budget)
        for chunk in batch.chunks:
            sequence = chunk.sequence
            if chunk.samples and sequence.can_join_decode_batch and self._is_done_guessing(chunk):
                self.decode_batch.join(sequence)

    def release(self, sequence: S) -> None:
        """Frees a sequence's request slot and pages. What the next turn of its conversation needs stays cached."""
        if sequence in self.decode_batch.members:
            self.decode_batch.leave(sequence)
        allocation = self.running.pop(sequence)
        self.pages.publish(allocation, sequence.tokens, sequence.computed_tokens, is_ending=True)
        end = self._node_for_last_state(sequence, allocation)
        self.request_slots.release(sequence.request_slot, end)

        if self.windows is not None:
            written = min(sequence.computed_tokens, len(sequence.tokens))
            written_pages = written // self._page_size if end is None else -(-written // self._page_size)
            self.windows.publish(allocation, written_pages)
            self.windows.keep(allocation.path, written)
            self.windows.release(allocation)
        self.pages.release(allocation)

        sequence.pages = []
        sequence.window_pages = []
        sequence.request_slot = NO_REQUEST_SLOT
        sequence.computed_tokens = 0
        sequence.guesses_on_device = 0

    def check_integrity(self) -> None:
        """Asserts that each page and each request slot is accounted for exactly once."""
        self.pages.check_integrity(self.running.values())
        if self.windows is not None:
            self.windows.check_integrity(self.running.values())
        self.request_slots.check_integrity([sequence.request_slot for sequence in self.running])
        assert self.decode_batch.members <= self.running.keys()

    def _pages_lacking(self, sequence: S, length: int) -> int:
        """How many more full pages a sequence needs for `length` tokens."""
        pages_needed = -(-length // self._page_size)  # rounded up
        return pages_needed - len(sequence.pages)

    def _forget(self, node: RadixNode) -> None:
        """A node that leaves the prefix cache takes its state and its window page with it."""
        if node.state_slot is not None:
            self.request_slots.forget(node)
        if self.windows is not None:
            self.windows.forget(node)

    def _publish_chunk(self, sequence: S) -> None:
        """Caches the pages that a sequence fills in this step, and keeps what the save points that it reaches need.

        A step writes each layer's entries before it reads them, so others can share the pages even in this one.
        """
        allocation = self.running[sequence]
        stop = sequence.computed_tokens
        self.pages.publish(allocation, sequence.tokens, stop)
        if self.windows is not None:
            self.windows.publish(allocation, stop // self._page_size)

        while sequence.save_points and sequence.save_points[0] <= stop:
            point = sequence.save_points.pop(0)
            pages = point // self._page_size
            if self._is_recurrent and pages <= len(allocation.path):
                self.request_slots.save(sequence.request_slot, allocation.path[pages - 1])
            if self.windows is not None:
                self.windows.keep(allocation.path, point)

    def _node_for_last_state(self, sequence: S, allocation: Allocation) -> RadixNode | None:
        """The node that ends just where an ending sequence's recurrent state is. None if that is not worth keeping."""
        position = sequence.computed_tokens
        full_pages, rest = divmod(position, self._page_size)
        if not self._is_recurrent or position > len(sequence.tokens) or not 0 < full_pages <= len(allocation.path):
            return None
        if sequence.guesses_in_flight:
            return None  # the state may have taken those in too

        last_full = allocation.path[full_pages - 1]
        if last_full.state_slot is not None:
            return None  # resuming from there costs less than a page
        if not rest:
            return last_full
        return self.pages.publish_partial_page(allocation, sequence.tokens, position)

    def _is_done_guessing(self, chunk: Chunk[S]) -> bool:
        """Whether the host knows a sequence's next position, and wants no guesses there."""
        run = chunk.run
        return not self.runs.depth_of(chunk.sequence) and (run is None or not (run.count or run.slack))
