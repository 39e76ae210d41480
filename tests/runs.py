"""Steps with runs of guesses, made without a scheduler."""

import numpy as np

from moemesh.kernels.sequences import Sequences


def sequences_of(decodes, chunks, entries, tokens):
    """Both lists hold (request slot, first position, tokens). Each token of a decode is an entry of its own."""
    listed = [(slot, first + offset, 1) for slot, first, count in decodes for offset in range(count)]
    decode_count = len(listed)
    listed += chunks
    request_slots, firsts, query_lens = np.array(listed, np.int32).reshape(-1, 3).T

    def padded(values, size=entries, fill=0):
        return np.pad(values, (0, size - len(values)), constant_values=fill).astype(np.int32)

    return Sequences(
        sequence_count=np.int32(len(listed)),
        decode_count=np.int32(decode_count),
        query_starts=padded(np.cumsum(query_lens) - query_lens),
        query_lens=padded(query_lens),
        seq_lens=padded(firsts + query_lens),
        request_slots=padded(request_slots, fill=-1),
        page_table=None,
        sequence_ids=padded(np.repeat(np.arange(len(listed)), query_lens), tokens),
    )
