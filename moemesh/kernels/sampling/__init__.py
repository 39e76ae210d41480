"""The sampler's searches of the vocabulary: for the best tokens, and for those that top-k and top-p keep."""

from moemesh.kernels.sampling.api import NO_TOKEN, best_token, skip_unless, top_tokens, widest_gap

__all__ = ["NO_TOKEN", "best_token", "skip_unless", "top_tokens", "widest_gap"]
