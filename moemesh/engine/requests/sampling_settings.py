"""A request's options as the sampler takes them: a few words for each sequence."""

import struct
from collections.abc import Iterable

from moemesh.engine.requests.options import Options

SETTINGS_TYPES = "fifffffiiII"  # as `struct` spells them
SETTINGS_WORDS = len(SETTINGS_TYPES)


def pack_settings(options: Options, prompt_length: int, key: Iterable[int]) -> bytes:
    filters = options.temperature, options.top_k, 1 - options.top_p, options.min_p
    penalties = options.presence_penalty, options.frequency_penalty, options.repetition_penalty - 1
    return struct.pack(SETTINGS_TYPES, *filters, *penalties, prompt_length, options.logprobs is not None, *key)
