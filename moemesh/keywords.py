# Written by scripts/generate_options.py from the declarations. Do not edit it.
"""The keyword arguments of the public calls, for editors and type checkers.

The classes named `Single...` lack `n`. A call that fits one gives a single completion for each prompt.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from moemesh.type_aliases import JsonObject

if TYPE_CHECKING:
    import numpy as np
    from jax.typing import DTypeLike

    from moemesh.sharding import Placement

type Int = int | np.integer
type Float = float | np.floating | np.integer


class PydanticModel(Protocol):
    def model_json_schema(self) -> JsonObject: ...


class LoadKeywords(TypedDict, total=False):
    revision: str | None
    """a branch, tag or commit of a hub id (default: main)"""
    hf_overrides: Mapping[str, object] | str | None
    """fields that replace those of config.json, as a dict or JSON text"""
    tokenizer: str | os.PathLike[str] | None
    """a hub id, folder or URL with another tokenizer (default: the model's)"""
    chat_template: str | os.PathLike[str] | None
    """a Jinja file, or its text, to format chats with (default: the tokenizer's)"""
    devices: Int | None
    """use the first N devices. On CPU they are virtual, and made if JAX has not started (default: all)"""
    tp: Int
    """devices that split attention, dense layers and the vocabulary. The rest are data rows (default: 1)"""
    dtype: DTypeLike
    """the type of the weights and the cache. float32 is true float32 throughout, and auto is bfloat16 (default:
    bfloat16)"""
    quantize: str | None
    """int8 quantises the experts as they load, and int8_all the other matrices too"""
    cache_dtype: str
    """fp8 keeps keys and values in 8 bits, so twice as many tokens fit (default: dtype)"""
    speculate: bool | Int | str | None
    """how to guess tokens ahead: ngram from earlier text, mtp with the model's draft head, or draft with draft_model.
    True is ngram, and so is a number, which stands for draft_tokens (default: off)"""
    draft_model: str | os.PathLike[str] | None
    """a hub id, folder or URL: a small model of the same vocabulary for draft, or for mtp a head that is stored apart
    from its model"""
    draft_tokens: Int | None
    """most tokens to guess at once. The engine guesses fewer where that is faster (default: 15 for ngram, 3 for mtp, 5
    for draft)"""
    redundant_experts: Int
    """spare slots in each layer, for replicas (default: 0)"""
    placement: Placement | JsonObject | str | os.PathLike[str] | None
    """a Placement, a load record to plan from, or the path of either (default: checkpoint order)"""
    max_context: Int | None
    """most tokens in a prompt and its reply together (default: the model's, if the cache holds it)"""
    cache_tokens: Int | None
    """size of the paged KV cache, over all data rows. With the native CPU kernels on Linux, it takes memory only as it
    fills (default: free GPU memory; 16,384 on CPU)"""
    host_cache_tokens: Int
    """tokens of evicted prefixes to keep in host memory, over all data rows (default: off)"""
    memory_fraction: Float | None
    """the share of each device's memory that the weights and the cache may take (default: about 0.85 of a GPU)"""
    max_batch_tokens: Int | None
    """most tokens in one step of one data row (default: 2,048; 512 on CPU)"""
    max_sequences: Int | None
    """most sequences running in one data row (default: 256; 64 on CPU; fewer if recurrent states would not fit)"""
    lora_rank: Int | None
    """room for adapters: the sum of their ranks (default: up to 64, or what adapters need)"""
    adapters: Mapping[str, str | os.PathLike[str]] | None
    """adapters to load at the start: for each name, a folder, hub id or URL in PEFT's format"""
    enable_eplb: bool
    """rebalance experts automatically (default: False)"""
    eplb_rebalance_num_iterations: Int
    """steps between rebalances (default: 1000)"""
    eplb_rebalance_layers_per_chunk: Int
    """most layers that move between two steps (default: 1)"""
    eplb_rebalance_bytes_per_step: Int | None
    """most bytes of experts that a device takes in between two steps; one expert always may (default: automatic)"""
    eplb_min_rebalancing_utilization_threshold: Float
    """an automatic rebalance is skipped above this utilisation (default: 1.0)"""
    prefix_cache: bool
    """requests share the pages of a common prefix (default: True)"""
    tool_format: str | None
    """how the model writes tool calls (default: from the chat template)"""
    random_weights: bool
    """build from config.json alone (default: False)"""
    drop_page_cache: bool
    """drop the files from the page cache after loading (default: False)"""
    storage_options: Mapping[str, object] | None
    """passed to fsspec, for a URL, and for later reads"""
    kernels: str
    """auto, xla, native_avx2, native_avx512, native_avx512_bf16 or mosaic_gpu_interpreted (default: auto)"""
    exchange: str
    """ragged sends only the rows in use within a host, and needs GPUs (default: padded)"""
    coordinator: str | None
    """on many hosts, the address of process 0"""
    num_processes: Int | None
    """on many hosts, the number of processes"""
    process_id: Int | None
    """on many hosts, this process's number, from 0"""
    detect_cluster: bool
    """take those three from Slurm, Open MPI or Kubernetes (default: False)"""
    progress: bool | None
    """progress bars (default: on terminals and in notebooks)"""


class ServerKeywords(TypedDict, total=False):
    host: str
    """the address to listen on (default: 127.0.0.1)"""
    port: Int
    """for HTTP. 0 lets the system choose (default: 8000)"""
    grpc_port: Int
    """for gRPC. 0 lets the system choose (default: 50051)"""
    served_model_name: str | None
    """what clients call the model (default: the name that it was loaded by)"""
    model_aliases: Collection[str]
    """further names that a request may give the model"""
    markers: bool
    """/v1/completions and /tokenize read a control token's spelling as that token, unless a request's markers is false
    (default: False)"""
    high_priority_first: bool
    """on OpenAI's and Anthropic's routes a higher priority goes first, as in SGLang, and not a lower one (default:
    False)"""
    api_key: str | None
    """required of all calls but health checks. moemesh serve also reads $MOEMESH_API_KEY"""
    open_metrics: bool
    """/metrics needs no key, for scrapers that cannot send one (default: False)"""
    admin_key: str | None
    """required of calls that change the model. moemesh serve also reads $MOEMESH_ADMIN_KEY"""
    cors_origins: Collection[str]
    """an origin whose web pages may call the server, such as https://chat.example.com; * stands for all"""
    tls_cert: str | os.PathLike[str] | None
    """a PEM certificate chain, for both protocols"""
    tls_key: str | os.PathLike[str] | None
    """the certificate's private key"""
    adapter_folder: str | os.PathLike[str] | None
    """whose subfolders are adapters that load when a request names them"""
    max_queue: Int
    """most sequences in hand, running or waiting (default: 4096)"""
    max_stored_mib: Int
    """the memory of stored responses, in MiB. The oldest go first; 0 stores none (default: 256)"""
    log_interval: Float
    """seconds between the log's lines of throughput; 0 writes none (default: 10)"""
    drain_seconds: Float
    """how long requests may go on after SIGTERM or close (default: 30)"""


class _RequestKeywords(TypedDict, total=False):
    max_tokens: Int | None
    """most new tokens (default: the checkpoint's, or else 256 for a plain prompt; until the context is full for a
    chat)"""
    min_tokens: Int | None
    """no end token is drawn before this many new tokens. Stop strings still apply (default: the checkpoint's, or else
    0)"""
    temperature: Float | None
    """0 is greedy. It becomes 1 if it is unset and a filter is on (default: the checkpoint's, or else 0.0)"""
    top_p: Float | None
    """the second filter: keeps the likeliest tokens, up to this probability in all. 1 is off (default: the
    checkpoint's, or else 1.0)"""
    top_k: Int | None
    """the first filter: keeps this many of the likeliest tokens. 0 or -1 is off. In every filter, tokens that tie are
    kept or dropped together (default: the checkpoint's, or else 0)"""
    min_p: Float | None
    """the third filter: keeps the tokens with at least this share of the likeliest one's probability. 0 is off
    (default: the checkpoint's, or else 0.0)"""
    seed: Int | None
    """the draws follow from it and the prompt, and do not depend on the request's neighbours"""
    stop: str | Collection[str] | None
    """up to 256 stop strings of 4,096 characters. They apply to the text, not the reasoning"""
    include_stop_str_in_output: bool | None
    """the text keeps the stop string or end token that ended it (default: False)"""
    skip_special_tokens: bool | None
    """special tokens have no text; otherwise they are spelt out (default: True)"""
    stop_token_ids: Collection[Int] | None
    """further end tokens"""
    suppress_tokens: Collection[Int] | None
    """ids that are never drawn. A grammar that allows nothing else overrules this and min_tokens"""
    allowed_token_ids: Collection[Int] | None
    """only these ids are drawn, so list an end token too. A grammar overrules it in the same way"""
    ignore_eos: bool | None
    """run past the model's own end tokens (default: False)"""
    logprobs: bool | Int | None
    """report log-probabilities, with 0 to 20 alternatives for each token; True stands for 0"""
    logprobs_mode: str | None
    """what logprobs reports: the model's own, temperature_logprobs after the temperature alone, or processed_logprobs
    after biases, penalties, bans, the temperature and the filters (default: raw_logprobs)"""
    prompt_logprobs: bool | Int | None
    """as logprobs, for each token of the prompt but the first. They are always the model's own, and bypass the prefix
    cache"""
    logit_bias: Mapping[Any, Float] | None
    """up to 1,024 token ids, each with a number to add"""
    presence_penalty: Float | None
    """as OpenAI's, over generated tokens (default: 0.0)"""
    frequency_penalty: Float | None
    """as OpenAI's, over generated tokens (default: 0.0)"""
    repetition_penalty: Float | None
    """as transformers', over the prompt too (default: the checkpoint's, or else 1.0)"""
    json_schema: Mapping[str, object] | str | PydanticModel | None
    """a JSON Schema that the answer must follow"""
    json_mode: bool | None
    """the answer must be a JSON object (default: False)"""
    regex: str | None
    """a pattern that the answer must match"""
    grammar: str | None
    """a Lark or GBNF grammar that the answer must follow"""
    structured_outputs: Mapping[str, object] | None
    """vLLM's spelling: one of json, json_object, regex, choice, grammar and structural_tag"""
    guided_json: Mapping[str, object] | str | PydanticModel | None
    """vLLM's older name for json_schema"""
    markers: bool | None
    """in a plain prompt, a control token's spelling becomes that token (default: False)"""
    add_special_tokens: bool | None
    """a plain prompt's text gets what the tokenizer adds, such as a BOS token, unless it begins with that (default:
    True)"""
    truncate_prompt_tokens: Int | None
    """a plain prompt keeps only its last tokens, this many at most. -1 keeps as many as leave room for the reply"""
    priority: Int | None
    """lower goes first, and it may be negative (default: 0)"""
    adapter: str | None
    """a loaded adapter"""
    return_experts: bool | None
    """report each token's experts (default: False)"""
    cache_salt: str | None
    """only requests that have the same salt share cached prefixes"""


class SingleKeywords(_RequestKeywords, total=False):
    speculate: bool | Int | None
    """the most tokens to guess at once, in the engine's way: up to 63, and True stands for 15. It changes no output
    (default: as given to load)"""


class SamplingKeywords(SingleKeywords, total=False):
    n: Int | None
    """completions of each prompt, up to 4,096 (default: 1)"""


class SingleChatKeywords(SingleKeywords, total=False):
    tools: Sequence[Mapping[str, object]] | None
    """functions that the model may call, declared as for OpenAI"""
    tool_choice: str | Mapping[str, object] | None
    """auto, none, required, the tool that must be called, or the tools that may be (default: auto)"""
    parallel_tool_calls: bool | None
    """a reply may make several calls (default: True)"""
    reasoning_effort: str | None
    """how much the model reasons: none, minimal, low, medium, high, xhigh, max"""
    template_options: Mapping[str, object] | None
    """further variables of the chat template, such as enable_thinking"""
    continue_final_message: bool | None
    """the reply goes on from the last message, which is left open (default: False)"""
    add_generation_prompt: bool | None
    """the prompt ends by opening the assistant's turn (default: True, unless the last message is continued)"""
    truncation: str | None
    """with auto, a conversation that is too long loses its oldest turns (default: disabled)"""


class ChatKeywords(SingleChatKeywords, SamplingKeywords):
    """What `chat` and `stream` take."""


class SingleLoadAndSamplingKeywords(LoadKeywords, _RequestKeywords):
    """What `moemesh.generate` takes, without `n`."""


class LoadAndSamplingKeywords(SingleLoadAndSamplingKeywords, total=False):
    """What `moemesh.generate` takes."""

    n: Int | None
    """completions of each prompt, up to 4,096 (default: 1)"""
