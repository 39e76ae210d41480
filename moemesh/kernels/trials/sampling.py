"""Trials of top-k and top-p."""

from collections.abc import Iterator

import numpy as np

from moemesh.kernels.sampling import widest_gap
from moemesh.kernels.trials.trial import Trial

NARROW = [(20, 0.95), (50, 1.0), (0, 0.5), (1, 1.0)]  # top-k and top-p
WIDE = [(5000, 1.0), (0, 0.999), (3000, 0.995), (0, 1.0)]


def trials(scale: int) -> Iterator[Trial]:
    if scale == 1:
        yield sampling_trial("narrow and wide filters", NARROW + WIDE, 20_000)
    else:
        yield sampling_trial("narrow filters", NARROW * 2, 151_936)
        yield sampling_trial("wide filters", WIDE * 2, 151_936)


def sampling_trial(case: str, filters: list[tuple[int, float]], vocab: int) -> Trial:
    """A row for each filter, which is a top-k and a top-p."""
    # Logits in eighths tie in crowds, so the order of a sum cannot move top-p's edge.
    normal = np.random.default_rng(0).standard_normal((len(filters), vocab), np.float32)
    logits = np.round(normal * 32) / 8
    gaps = logits.max(1, keepdims=True) - logits
    top_k, top_p = np.array(filters).T
    tail = (1 - top_p).astype(np.float32)
    arguments = (gaps, top_k.astype(np.int32), tail)
    return Trial("sampler", case, widest_gap, arguments, logits.nbytes)
