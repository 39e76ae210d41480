"""The types that the versions of the delta rule, and of the making of its inputs, share."""

from typing import NamedTuple

from jax import Array


class DeltaProjections(NamedTuple):
    """What a KDA layer projects from each token. All are float32."""

    qkv: tuple[Array, ...]  # three of [tokens, heads * width]
    forget: Array  # [tokens, heads * width]
    beta: Array  # [tokens, heads]


class DeltaWeights(NamedTuple):
    """The weights that turn the projections into the rule's inputs. All are float32."""

    convolutions: tuple[Array, ...]  # three of [layers, heads * width, 1, taps]
    forget_bias: Array  # [layers, heads * width]
    log_rate: Array  # [layers, heads]


class DeltaInputs(NamedTuple):
    """What the rule takes for each token. All are float32. A row of zeros leaves the state as it is."""

    q: Array  # [tokens, groups, key]: a group is a run of consecutive heads, or a single one
    k: Array  # [tokens, groups, key]
    v: Array  # [tokens, heads, value]
    log_decay: Array  # [tokens, heads, key] or [tokens, heads, 1], not above 0
    beta: Array  # [tokens, heads, 1]


class DeltaLog[T](NamedTuple):
    """What a commit needs of each entry of a run: its `DeltaInputs` but for q, as [layers, entries, ...]."""

    k: T
    v: T
    log_decay: T
    beta: T


def inputs_of(log: DeltaLog[Array]) -> DeltaInputs:
    """Inputs that change a state as the logged ones would. Their outputs mean nothing."""
    return DeltaInputs(log.k, *log)
