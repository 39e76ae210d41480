"""Which of a loaded model's weights an update replaces, and whether it fits them."""

from collections.abc import Container, Mapping

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.matching import Binding, check_tensors, possible_bindings
from moemesh.convert.model_files import INDEX_FILE
from moemesh.convert.safetensors import Tensor
from moemesh.convert.tying import are_equal, cannot_untie, tied_pair
from moemesh.convert.update_sources import Arrays
from moemesh.errors import CheckpointError
from moemesh.model.decoder import Decoder, LayeredModel
from moemesh.model.heads.head import DraftHead
from moemesh.model.mixers.cache_format import warn_of_unused_scales


def bind_update(
    model: LayeredModel, update: Checkpoint | Arrays, held: list[set[int]] | None, head: DraftHead | None = None
) -> list[Binding]:
    """Binds the weights that an update touches, each in the spelling that it uses most, and checks all its tensors.

    Args:
        held: this process's experts in each MoE layer, whose files are opened. None means all experts.
        head: a draft head that takes some of the update's tensors, or all. Those are bound by a call of their own.
    """
    options_of_weights = list(possible_bindings(model))
    if isinstance(update, Checkpoint):
        _open_needed_files(update, options_of_weights, held)

    def score(binding: Binding) -> tuple[int, bool]:
        """How many of its tensors the update has, and whether the first of them has the right shape."""
        given = [name for name in binding.names() if name in update.tensors]
        if not given:
            return 0, False
        return len(given), binding.fits(update.tensors[given[0]])

    bindings = []
    for options in options_of_weights:
        best = max(options, key=score)
        if any(name in update.tensors for name in best.names()):
            bindings.append(best)

    check_tensors(bindings, _meant_for(model, update.tensors, head), model.skipped, is_partial=True)
    if not bindings and head is None:
        raise CheckpointError("the update has no tensor that this model uses")
    warn_of_unused_scales(model, update.tensors)
    return bindings


def _meant_for(
    model: LayeredModel, tensors: Mapping[str, Tensor | None], head: DraftHead | None
) -> Mapping[str, Tensor | None]:
    if isinstance(model, DraftHead):
        return {name: tensor for name, tensor in tensors.items() if model.owns(name)}
    if head is not None:
        return {name: tensor for name, tensor in tensors.items() if not head.owns(name)}
    return tensors


def check_ties(model: Decoder, update: Checkpoint | Arrays, readable: Container[str]) -> None:
    """Refuses a head that differs from the embedding, for which a tied model has no room."""
    pair = tied_pair(model, readable)
    if pair is None:
        return
    if isinstance(update, Checkpoint):
        update.open(pair)

    embedding, head = pair
    if not are_equal(update, embedding, head):
        raise cannot_untie(embedding, head)


def _open_needed_files(
    checkpoint: Checkpoint, options_of_weights: list[list[Binding]], held: list[set[int]] | None
) -> None:
    """Opens the files of the tensors that this process may read, in any spelling."""
    listed: list[str] = []
    for options in options_of_weights:
        for binding in options:
            listed += [name for name in binding.names(held) if name in checkpoint.tensors]

    checkpoint.open(listed)
    lost = [name for name in listed if name not in checkpoint.tensors]
    if lost:  # it would pass for a partial update
        raise CheckpointError(f"{checkpoint.files.label(INDEX_FILE)} lists {lost[0]}, which its file lacks")
