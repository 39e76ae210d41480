"""The flags that stand for keyword arguments, and what the commands do with them alike."""

import argparse
import sys
from typing import Any

import moemesh
from moemesh.defaults import DEFAULT_MODEL, DTYPES, EXCHANGES

ALIASES = {"redundant_experts": ["--ep-num-redundant-experts"]}  # SGLang's
# Each flag is the keyword of the same name, with its argparse settings.
LOAD_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"help": f"a hub id, a folder or a URL (default: {DEFAULT_MODEL})"},
    "revision": {"help": "a branch, tag or commit of a hub id (default: main)"},
    "devices": {"type": int, "help": "use the first N devices; on CPU they are virtual (default: all)"},
    "tp": {"type": int, "help": "devices that split attention and dense layers (default: 1)"},
    "dtype": {"choices": DTYPES, "help": "default: bfloat16"},
    "quantize": {"choices": ["int8"], "help": "quantise the experts as they are loaded"},
    "speculate": {"type": int, "nargs": "?", "const": True, "help": "guess up to N tokens from earlier text (15)"},
    "redundant_experts": {"type": int, "help": "spare slots in each layer, for replicas"},
    "placement": {"metavar": "FILE", "help": "a saved placement, or a load record to plan one from"},
    "enable_eplb": {"action": "store_true", "help": "rebalance experts automatically"},
    "eplb_rebalance_num_iterations": {"type": int, "help": "steps between rebalances (default: 1000)"},
    "eplb_rebalance_layers_per_chunk": {"type": int, "help": "layers that move between two steps (default: 1)"},
    "eplb_min_rebalancing_utilization_threshold": {
        "type": float,
        "help": "skip it above this utilisation (default: 1)",
    },
    "lora_rank": {"type": int, "help": "room for adapters: the sum of their ranks (default: up to 64)"},
    "max_context": {"type": int, "help": "most tokens in a prompt and its reply together"},
    "cache_tokens": {"type": int, "help": "size of the KV cache"},
    "max_batch_tokens": {"type": int, "help": "most tokens in one step of one data row"},
    "max_sequences": {"type": int, "help": "most sequences running in one data row"},
    "prefix_cache": {"action": argparse.BooleanOptionalAction, "help": "share the pages of common prefixes (default)"},
    "tool_format": {"metavar": "NAME", "help": "how the model writes tool calls (default: from its chat template)"},
    "random_weights": {"action": "store_true", "help": "build from config.json alone"},
    "drop_page_cache": {"action": "store_true", "help": "drop the files from the page cache after loading"},
    "kernels": {"help": "auto (default), xla, or another of the choices in docs/api.md"},
    "exchange": {"choices": EXCHANGES, "help": "ragged sends only the rows in use, and needs GPUs (default: padded)"},
    "coordinator": {"metavar": "HOST:PORT", "help": "on many hosts, the address of process 0"},
    "num_processes": {"type": int},
    "process_id": {"type": int},
    "detect_cluster": {"action": "store_true", "help": "take those three from Slurm, Open MPI or Kubernetes"},
}
SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "most new tokens"},
    "min_tokens": {"type": int, "help": "new tokens before an end token may come"},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "min_p": {"type": float},
    "seed": {"type": int},
    "stop": {"action": "append", "metavar": "TEXT", "help": "a stop string; may be repeated"},
    "ignore_eos": {"action": "store_true"},
    "presence_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "repetition_penalty": {"type": float},
    "json_schema": {"metavar": "JSON", "help": "a schema that the answer must follow"},
    "json_mode": {"action": "store_true", "help": "the answer must be a JSON object"},
    "regex": {"help": "a pattern that the answer must match"},
    "grammar": {"metavar": "TEXT", "help": "a Lark or GBNF grammar that the answer must follow"},
}
SERVE_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"help": "the address to listen on (default: 127.0.0.1)"},
    "port": {"type": int, "help": "for HTTP (default: 8000)"},
    "grpc_port": {"type": int, "help": "default: 50051"},
    "served_model_name": {"metavar": "NAME", "help": "default: MODEL"},
    "api_key": {"metavar": "KEY", "help": "required of all calls but health checks (default: $MOEMESH_API_KEY)"},
    "admin_key": {"metavar": "KEY", "help": "required of calls that change the model (default: $MOEMESH_ADMIN_KEY)"},
    "tls_cert": {"metavar": "FILE", "help": "a PEM certificate chain, for both protocols"},
    "tls_key": {"metavar": "FILE", "help": "its private key"},
    "max_queue": {"type": int, "help": "most sequences in hand, running or waiting (default: 4096)"},
    "drain_seconds": {"type": float, "help": "how long requests may go on after SIGTERM (default: 30)"},
}


def given(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(arguments, name)) is not None}


def load_engine(arguments: argparse.Namespace) -> "moemesh.Engine":
    return moemesh.load(**given(arguments, LOAD_FLAGS))


def report(error: moemesh.MoemeshError) -> None:
    print("moemesh: error:", *str(error).split(), file=sys.stderr)
