"""Builds the drafter of a model, for `load` and for `plan`, and refuses one that cannot guess for it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto

from moemesh.convert.safetensors import Tensor
from moemesh.errors import CheckpointError, InputError
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.model.families import DRAFT_HEADS, build_head, build_model, model_type_of
from moemesh.model.heads.head import DraftHead, check_fit
from moemesh.model.heads.plain import PLAIN_HEAD
from moemesh.model.quantization import read_quantization
from moemesh.model.weights import Target

LEAST_VOCAB_SHARE = 0.9  # the smaller of two vocabularies beside the larger, if they differ only by their padding
_OTHER_WAYS = 'give a head as draft_model, or use speculate="ngram", or "draft" with a small model'


class NoHeadError(CheckpointError):
    """A checkpoint has no draft head."""


class Place(Enum):
    """Where a drafter's tensors are."""

    IN_MODEL = auto()  # among those of the model's checkpoint
    BESIDE_MODEL = auto()  # in its folder: see `convert/head_files.py`
    DRAFT_MODEL = auto()  # where that argument says

    def naming_errors(self) -> AbstractContextManager[None]:
        """Says that an error is about the argument `draft_model`, if it is."""
        return about_draft_model() if self is Place.DRAFT_MODEL else nullcontext()


@dataclass(frozen=True)
class DrafterBlueprint:
    """What is known of a drafter apart from its model."""

    config: Config
    name: str  # of its checkpoint, for messages
    is_head: bool
    place: Place
    tensors: Mapping[str, Tensor | None] | None = None  # of that checkpoint, if they are known

    @property
    def is_apart(self) -> bool:
        return self.place is not Place.IN_MODEL

    def build(self, model: Decoder) -> Drafter:
        """The drafter with abstract weights, for the model's mesh, type and kernels."""
        target = replace(model.target, redundant_experts=0, placed_slots=None)  # its experts never move
        with self.place.naming_errors():
            if target.quantize == "int8" and self.is_apart and read_quantization(self.config) is not None:
                target = replace(target, quantize=None)  # which would refuse its experts, and is meant for the model's
            return self._build_head(model, target) if self.is_head else self._build_model(model, target)

    def _build_head(self, model: Decoder, target: Target) -> DraftHead:
        head = build_head(self.config, target, self.tensors)
        if head is not None:
            assert not head.is_recurrent, "a head runs positions again, which a state cannot"
            check_fit(head, model, self.config)
            return head

        if self.is_apart:
            raise NoHeadError(
                f"{self.name} holds no draft head, or lacks the config.json of a trained one; "
                'for a whole small model, use speculate="draft"'
            )
        model_type = model_type_of(self.config)
        if model_type in DRAFT_HEADS:
            reason = "was saved without its multi-token-prediction layers"
        else:
            reason = f"is a {model_type} model, whose checkpoints have none that moemesh reads"
        raise NoHeadError(f'speculate="mtp" needs a draft head, but {self.name} {reason}; {_OTHER_WAYS}')

    def _build_model(self, model: Decoder, target: Target) -> Decoder:
        if self.config.fields.get("model_type") == PLAIN_HEAD:
            raise CheckpointError(f'{self.name} is a draft head, and not a whole model; use speculate="mtp"')
        drafter = build_model(self.config, target, self.tensors)

        smaller, larger = sorted((drafter.vocab_size, model.vocab_size))
        if smaller < LEAST_VOCAB_SHARE * larger:
            raise CheckpointError(
                f"{self.name} has another vocabulary than the model: {drafter.vocab_size:,} tokens, and not "
                f"{model.vocab_size:,}"
            )
        return drafter


@contextmanager
def about_draft_model() -> Iterator[None]:
    """Starts the message of an error with the argument's name."""
    try:
        yield
    except (CheckpointError, InputError) as error:
        raise type(error)(f"draft_model: {error}") from None
