"""The stages that find a model's files and read the small ones. None of them downloads any weights."""

import logging
import os
from dataclasses import dataclass
from functools import partial

from moemesh.convert.access import Access
from moemesh.convert.config_file import read_config
from moemesh.convert.description import describe
from moemesh.convert.listing import Listing
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE, TOKENIZER_FILES, ModelFiles
from moemesh.convert.overrides import notes_on_unread
from moemesh.engine.arguments import EngineArgs
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.planning.drafter import about_draft_model
from moemesh.engine.requests.generation_config import GenerationConfig
from moemesh.errors import CheckpointError, InputError
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import model_type_of
from moemesh.text.loading import load_processor, read_chat_template
from moemesh.text.processor import TextProcessor

# A tokenizer's size beside the model's vocabulary. Models pad theirs, and fine-tuning adds a few tokens.
LEAST_VOCAB_SHARE = 0.9
MOST_VOCAB_SHARE = 1.01

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model's files, and what the small ones say of it."""

    access: Access  # for later updates and adapters
    files: ModelFiles
    config: Config
    listing: Listing  # of the checkpoint's tensors
    tokenizer_files: ModelFiles | None  # None unless they are not the model's own
    draft_files: ModelFiles | None  # those of `draft_model`
    chat_template: str | None  # the source of one that the user gave


def find_model(args: EngineArgs, cluster: Cluster) -> ModelSource:
    """Finds the model's files, and reads its config. Every process gets the same commit of a hub id."""
    chat_template = None if args.chat_template is None else read_chat_template(args.chat_template)
    access = Access(args.model, args.revision, args.storage_options, args.progress, args.hf_overrides)
    files, tokenizer_files, draft_files = _find_files(access, args, cluster)
    config = read_config(files, args.hf_overrides)
    return ModelSource(access, files, config, Listing(files), tokenizer_files, draft_files, chat_template)


def _find_files(
    access: Access, args: EngineArgs, cluster: Cluster
) -> tuple[ModelFiles, ModelFiles | None, ModelFiles | None]:
    """Process 0 alone resolves a hub id, since a branch can move between two look-ups."""
    commits: list[str | None] = [None, None, None]
    if cluster.process:
        commits = cluster.gather(commits)[0]
    model_commit, tokenizer_commit, draft_commit = commits

    files = access.find(access.model, commit=model_commit)
    tokenizer_files = _find_tokenizer(access, args.tokenizer, tokenizer_commit)
    with about_draft_model():
        draft_files = None if args.draft_model is None else access.find(args.draft_model, commit=draft_commit)
    found = files, tokenizer_files, draft_files

    if not cluster.process:
        cluster.gather([each.commit if each else None for each in found])
        if files.exists(ADAPTER_CONFIG_FILE):  # transformers would apply it
            logger.warning("%s also holds an adapter, which is not applied; load it with load_adapter", files.name)
    return found


def _find_tokenizer(access: Access, tokenizer: str | os.PathLike[str] | None, commit: str | None) -> ModelFiles | None:
    """None for the model's own, which launch scripts often name a second time."""
    if tokenizer is None or os.fspath(tokenizer) == os.fspath(access.model):
        return None
    try:
        return access.find(tokenizer, TOKENIZER_FILES, commit)
    except CheckpointError as error:
        raise CheckpointError(f"tokenizer: {error}") from None


@dataclass(frozen=True)
class TextSettings:
    """How the model's text is encoded and generated."""

    processor: TextProcessor | None  # None if the model has no tokenizer
    generation: GenerationConfig
    sampled_vocab: int  # models pad their vocabulary; the ids that the tokenizer lacks are never sampled
    description: ModelFiles  # the config and the tokenizer's files, as the arguments have changed them


def read_text_settings(source: ModelSource, decoder: Decoder, args: EngineArgs) -> TextSettings:
    """Reads the tokenizer, the chat template and the generation config."""
    processor = _load_processor(source, decoder, args)
    tokenizer = processor.tokenizer if processor else None
    generation = GenerationConfig.read(source.files, source.config, processor)
    if args.hf_overrides:
        read_generation = partial(GenerationConfig.read, source.files, processor=processor)
        for note in notes_on_unread(read_config(source.files), args.hf_overrides, also_read_by=read_generation):
            logger.warning("%s", note)

    sampled_vocab = decoder.vocab_size
    if tokenizer:
        sampled_vocab = min(sampled_vocab, tokenizer.vocab_size)
    description = describe(
        source.files,
        hf_overrides=args.hf_overrides,
        tokenizer_files=source.tokenizer_files,
        chat_template=source.chat_template,
    )
    return TextSettings(processor, generation, sampled_vocab, description)


def _load_processor(source: ModelSource, decoder: Decoder, args: EngineArgs) -> TextProcessor | None:
    files = source.tokenizer_files or source.files
    model_type = model_type_of(source.config)
    processor = load_processor(
        files.folder, args.tool_format, chat_template=source.chat_template, model_type=model_type
    )

    if processor is None and args.tokenizer is not None:
        raise CheckpointError(f"tokenizer: {files.name} has neither tokenizer.json nor tiktoken.model")
    if processor is None and source.chat_template is not None:
        raise InputError(f"chat_template needs a tokenizer, and {files.name} has none; name one with tokenizer")
    if processor is not None and source.tokenizer_files is not None:
        _check_vocabulary(files, processor.tokenizer.vocab_size, decoder.vocab_size)
    return processor


def _check_vocabulary(files: ModelFiles, tokens: int, model_tokens: int) -> None:
    if not LEAST_VOCAB_SHARE <= tokens / model_tokens <= MOST_VOCAB_SHARE:
        raise CheckpointError(
            f"tokenizer: {files.name} does not fit this model, since it has {tokens:,} tokens and the model has "
            f"{model_tokens:,}. It may have {LEAST_VOCAB_SHARE:.0%} to {MOST_VOCAB_SHARE:.0%} as many"
        )
