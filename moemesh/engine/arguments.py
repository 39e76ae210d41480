"""The arguments of `moemesh.load`, with every check of them that needs neither devices nor files.

After a change to a declaration, run `python scripts/generate_options.py`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from moemesh import checks
from moemesh.declarations import (
    Flag,
    Integer,
    Number,
    OneOf,
    check_json_object,
    check_keywords,
    declarations_of,
    declare,
    defaults_of,
)
from moemesh.defaults import DEFAULT_MODEL, DTYPES, EXCHANGES, MAX_DEVICES, MAX_RANK, MAX_SLOTS, PADDED
from moemesh.engine.argument_checks import (
    MAX_DRAFT_TOKENS,
    USUAL_DRAFT_TOKENS,
    HostCacheSize,
    OneOfDtypes,
    Speculation,
    check_adapters,
    check_coordinator,
    check_host_cache,
    check_text_or_path,
    check_way_to_speculate,
)
from moemesh.errors import InputError
from moemesh.type_aliases import JsonObject

if TYPE_CHECKING:  # it would import JAX, which the command line's help does without
    from moemesh.sharding import Placement

MAX_PROCESSES = 4096


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """What the caller asked of `load`. `from_keywords` makes one from unchecked values."""

    # The model and the mesh
    model: str | os.PathLike[str] = declare(
        DEFAULT_MODEL, "a [hub id, folder or URL](checkpoints.md)", flag=Flag(), is_secret=True
    )
    revision: str | None = declare(
        None, "a branch, tag or commit of a hub id", default_help="`main`", flag=Flag("NAME")
    )
    hf_overrides: JsonObject | None = declare(
        None,
        "fields that [replace those of `config.json`](checkpoints.md#overriding-the-config), as a dict or JSON text",
        check=check_json_object,
        accepts="Mapping[str, object] | str | None",
        flag=Flag("JSON"),
    )
    tokenizer: str | os.PathLike[str] | None = declare(
        None,
        "a hub id, folder or URL with [another tokenizer](checkpoints.md#another-tokenizer-or-template)",
        default_help="the model's",
        check=check_text_or_path,
        flag=Flag(),
        is_secret=True,
    )
    chat_template: str | os.PathLike[str] | None = declare(
        None,
        "a Jinja file, or its text, to [format chats with](checkpoints.md#another-tokenizer-or-template)",
        default_help="the tokenizer's",
        check=check_text_or_path,
        flag=Flag("FILE"),
    )
    devices: int | None = declare(
        None,
        "use the first N devices. On CPU they are virtual, and made if JAX has not started",
        default_help="all",
        check=Integer(1, MAX_DEVICES),
        flag=Flag(),
    )
    tp: int = declare(
        1,
        "devices that split attention, dense layers and the vocabulary. The rest are data rows",
        check=Integer(1),
        flag=Flag(),
    )
    dtype: str = declare(
        "bfloat16",
        'the type of the weights and the cache. `"float32"` is true float32 throughout, and `"auto"` is bfloat16',
        check=OneOfDtypes((*DTYPES, "auto")),
        accepts="DTypeLike",
        flag=Flag(),
    )
    quantize: str | None = declare(
        None,
        '`"int8"` [quantises the experts](models.md#quantised-formats) as they load, and `"int8_all"` the other '
        "matrices too",
        check=OneOf(("int8", "int8_all")),
        flag=Flag(),
    )
    cache_dtype: str = declare(
        "auto",
        '`"fp8"` keeps keys and values [in 8 bits](cache.md#fp8), so twice as many tokens fit',
        default_help="`dtype`",
        check=OneOf(("auto", "fp8")),
        flag=Flag(),
    )
    speculate: int | Speculation = declare(
        False,
        'how to [guess tokens ahead](speculation.md): `"ngram"` from earlier text, `"mtp"` with the model\'s draft '
        'head, or `"draft"` with `draft_model`. `True` is `"ngram"`, and so is a number, which stands for '
        "`draft_tokens`",
        default_help="off",
        check=check_way_to_speculate,
        accepts="bool | int | str | None",
        flag=Flag("ngram|mtp|draft|N", may_be_bare=True),
    )
    draft_model: str | os.PathLike[str] | None = declare(
        None,
        'a hub id, folder or URL: a small model of the same vocabulary for `"draft"`, or for `"mtp"` a head that is '
        "stored apart from its model",
        check=check_text_or_path,
        flag=Flag(),
        is_secret=True,
    )
    draft_tokens: int | None = declare(
        None,
        "most tokens to guess at once. The engine guesses fewer where that is faster",
        default_help=", ".join(f'{count} for `"{way}"`' for way, count in USUAL_DRAFT_TOKENS.items()),
        check=Integer(1, MAX_DRAFT_TOKENS),
        flag=Flag(),
    )
    redundant_experts: int = declare(
        0,
        "spare slots in each layer, for replicas",
        check=Integer(0, MAX_SLOTS // 2),
        flag=Flag(alias="--ep-num-redundant-experts"),  # SGLang's
    )
    placement: "Placement | JsonObject | str | os.PathLike[str] | None" = declare(
        None,
        "a `Placement`, a [load record](live.md#expert-load) to plan from, or the path of either",
        default_help="checkpoint order",
        flag=Flag("FILE"),
    )

    # Sizes. None leaves the choice to the memory plan.
    max_context: int | None = declare(
        None,
        "most tokens in a prompt and its reply together",
        default_help="the model's, if the cache holds it",
        check=Integer(1),
        flag=Flag(),
    )
    cache_tokens: int | None = declare(
        None,
        "size of the paged KV cache, over all data rows. "
        "With the native CPU kernels on Linux, it takes memory only as it fills",
        default_help="free GPU memory; 16,384 on CPU",
        check=Integer(1),
        flag=Flag(),
    )
    host_cache_tokens: int | HostCacheSize = declare(
        0,
        "tokens of evicted prefixes to [keep in host memory](cache.md#host-memory), over all data rows",
        default_help="off",
        check=check_host_cache,
        accepts="int",
        flag=Flag("N"),
    )
    memory_fraction: float | None = declare(
        None,
        "the [share of each device's memory](plan.md#a-share-of-the-memory) that the weights and the cache may take",
        default_help="about 0.85 of a GPU",
        check=Number(0, 1, above=True),
        flag=Flag(),
    )
    max_batch_tokens: int | None = declare(
        None,
        "most tokens in one step of one data row",
        default_help="2,048; 512 on CPU",
        check=Integer(1, 2**16),
        flag=Flag(),
    )
    max_sequences: int | None = declare(
        None,
        "most sequences running in one data row",
        default_help="256; 64 on CPU; fewer if recurrent states would not fit",
        check=Integer(1, 2**16),
        flag=Flag(),
    )
    lora_rank: int | None = declare(
        None,
        "room for [adapters](adapters.md#the-pool): the sum of their ranks",
        default_help="up to 64, or what `adapters` need",
        check=Integer(0, MAX_RANK),
        flag=Flag(),
    )
    adapters: Mapping[str, str] | None = declare(
        None,
        "[adapters](adapters.md) to load at the start: for each name, a folder, hub id or URL in PEFT's format",
        check=check_adapters,
        accepts="Mapping[str, str | os.PathLike[str]] | None",
        is_secret=True,
    )

    # Automatic rebalancing, under SGLang's names
    enable_eplb: bool = declare(
        False, "[rebalance experts automatically](live.md#rebalancing)", check=checks.flag, flag=Flag()
    )
    eplb_rebalance_num_iterations: int = declare(1000, "steps between rebalances", check=Integer(1), flag=Flag())
    eplb_rebalance_layers_per_chunk: int = declare(
        1, "most layers that move between two steps", check=Integer(1), flag=Flag()
    )
    eplb_rebalance_bytes_per_step: int | None = declare(
        None,
        "most bytes of experts that a device takes in between two steps; one expert always may",
        default_help="automatic",
        check=Integer(1, 2**62),
        flag=Flag(),
    )
    eplb_min_rebalancing_utilization_threshold: float = declare(
        1.0, "an automatic rebalance is skipped above this utilisation", check=Number(0, 1), flag=Flag()
    )

    # Requests
    prefix_cache: bool = declare(True, "requests share the pages of a common prefix", check=checks.flag, flag=Flag())
    tool_format: str | None = declare(
        None,
        "[how the model writes tool calls](structured.md#tool-calls)",
        default_help="from the chat template",
        flag=Flag("NAME"),
    )

    # Reading the weights
    random_weights: bool = declare(False, "build from `config.json` alone", check=checks.flag, flag=Flag())
    drop_page_cache: bool = declare(False, "drop the files from the page cache after loading", flag=Flag())
    storage_options: Mapping[str, object] | None = declare(
        None, "passed to fsspec, for a URL, and for [later reads](checkpoints.md)", is_secret=True
    )

    # The compiled step
    kernels: str = declare(
        "auto",
        "`auto`, `xla`, `native_avx2`, `native_avx512`, `native_avx512_bf16` or `mosaic_gpu_interpreted`",
        flag=Flag(),
    )
    exchange: str = declare(
        PADDED,
        '`"ragged"` sends only the rows in use within a host, and needs GPUs',
        check=OneOf(EXCHANGES),
        flag=Flag(),
    )

    # Many hosts
    coordinator: str | None = declare(
        None,
        "on [many hosts](gpus.md#many-hosts), the address of process 0",
        check=check_coordinator,
        flag=Flag("HOST:PORT"),
    )
    num_processes: int | None = declare(
        None, "on many hosts, the number of processes", check=Integer(1, MAX_PROCESSES), flag=Flag()
    )
    process_id: int | None = declare(None, "on many hosts, this process's number, from 0", flag=Flag())
    detect_cluster: bool = declare(
        False, "take those three from Slurm, Open MPI or Kubernetes", check=checks.flag, flag=Flag()
    )

    progress: bool | None = declare(None, "progress bars", default_help="on terminals and in notebooks")

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], given: Mapping[str, object]) -> Self:
        """Checks the keyword arguments of `load`. `dtype` becomes a name."""
        return cls(model=model, **check_keywords("argument", given, LOAD_KEYWORDS))

    def __post_init__(self) -> None:
        """Checks the arguments that depend on each other."""
        is_given = [value is not None for value in (self.coordinator, self.num_processes, self.process_id)]
        if any(is_given) and not all(is_given) and not self.detect_cluster:
            raise InputError("coordinator, num_processes and process_id go together, unless detect_cluster is set")

        if self.process_id is not None:
            processes = MAX_PROCESSES if self.num_processes is None else self.num_processes
            checks.integer("process_id", self.process_id, 0, processes - 1)

        if self.host_cache_tokens and not self.prefix_cache:
            raise InputError("host_cache_tokens keeps what the prefix cache evicts, so it needs prefix_cache")
        self._check_speculation()

    def _check_speculation(self) -> None:
        if self.speculation == "draft" and self.draft_model is None:
            raise InputError('speculate="draft" needs draft_model, a small model with the same vocabulary')
        if self.speculation == "ngram" and self.draft_model is not None:
            raise InputError('draft_model needs speculate="draft" if it is a small model, or "mtp" if it is a head')
        if self.draft_tokens is not None and not isinstance(self.speculate, str):
            raise InputError('draft_tokens needs the way to guess by name: speculate="ngram", "mtp" or "draft"')

    @property
    def speculation(self) -> Speculation:
        """Where guesses come from. Without `speculate`, a request may still ask for n-grams."""
        return self.speculate if isinstance(self.speculate, str) else "ngram"

    @property
    def most_draft_tokens(self) -> int:
        """The most tokens to guess at once, for requests that do not say. It is 0 without `speculate`."""
        if isinstance(self.speculate, str):
            return self.draft_tokens or USUAL_DRAFT_TOKENS[self.speculate]
        return int(self.speculate)


ENGINE_ARGS = declarations_of(EngineArgs)
LOAD_KEYWORDS = {name: declaration for name, declaration in ENGINE_ARGS.items() if name != "model"}
LOAD_DEFAULTS = defaults_of(LOAD_KEYWORDS)
