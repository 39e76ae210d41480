"""What SGLang's two protocols, gRPC and HTTP, have in common."""

from moemesh.engine.core import EngineCore
from moemesh.engine.results import Stats
from moemesh.errors import InputError, brief

DP_SIZE = 1  # to a gateway this is one worker, since the engine chooses the data row itself


def weight_version_name(core: EngineCore, version: int) -> str:
    """SGLang's `weight_version` is a text: the caller's label, or else our count of updates."""
    return core.weight_label(version) or str(version)


def check_rank(name: str, rank: object) -> None:
    """Refuses a data-parallel rank that a gateway cannot have learnt from this server."""
    if rank != 0:
        raise InputError(f"{name} must be 0, not {brief(rank)}: this is one worker, which chooses the data row itself")


def accept_length(stats: Stats) -> float:
    """The mean number of tokens that a sequence gains in a step, which is above 1 if guesses were right."""
    return stats.generated_tokens / max(stats.generated_tokens - stats.accepted_tokens, 1)
