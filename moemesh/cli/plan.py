"""`moemesh plan`."""

import argparse
import json
import shlex
from collections.abc import Iterator

from moemesh.cli.flags import add_flags, flag_name, given_values
from moemesh.defaults import GPU_NAMES
from moemesh.engine.arguments import ENGINE_ARGS
from moemesh.type_aliases import JsonObject

_OWN_KEYWORDS = ("gpu", "devices", "tp", "sequences", "context", "compile")
# These mean what they do to `load`.
_LOAD_KEYWORDS = (
    *("revision", "hf_overrides", "dtype", "quantize", "cache_dtype", "speculate", "draft_model"),
    *("redundant_experts", "exchange", "memory_fraction", "host_cache_tokens"),
)

_VERDICT = "{devices} x {gpu}, tp={tp}: {verdict} with {sequences:,} sequences of {context:,} tokens"
_MEMORY = """\
On each device
  memory      {memory_bytes_per_device:>9}, of which
  weights     {weight_bytes_per_device:>9} in {formats}{drafter}
  cache       {needed_cache_bytes_per_device:>9} for those sequences{kinds}
  adapters    {adapter_bytes_per_device:>9} kept for LoRA
  workspace   {workspace_bytes_per_device:>9} kept for a step's temporaries
  reserved    {reserved_bytes_per_device:>9} outside JAX's share
  free        {free_bytes_per_device:>9}
All devices together have room for {cache_tokens:,} tokens of cache
Exchange      {exchange_bytes_per_token:>9} for each token"""
_HOST_CACHE = """\
Host cache    {bytes_per_host:>9} on each host for {tokens:,} tokens; \
{staging_bytes_per_device} of each device's workspace is for its copies"""
_SPEEDS = """\
Limits, which no real run reaches
  decode      {memory_bound_tokens_per_second:9,.0f} tokens/s, by memory bandwidth
  prefill     {compute_bound_tokens_per_second:9,.0f} tokens/s, by arithmetic
For serve and the other commands: --devices {devices} --tp {tp} --max-sequences {max_sequences}{flags}"""
_COMPILED = """\
The {name} step of {tokens:,} tokens, sampler included, on each device (compiled in {seconds:.0f} s)
  peak memory {peak_bytes:>9}: weights {weight_bytes}, cache {cache_bytes}, temporaries {temporary_bytes}
  launches    {launches:9,}: {launches_per_layer:.1f} a layer, and {sampler_launches:,} in the sampler
  host syncs  {host_syncs:9,}
  collectives {collectives:9,}, with results of {collective_bytes}
  sent        {bytes_to_other_hosts:>9} to other hosts, or {bytes_to_other_hosts_per_layer} a layer"""
_DRAFTER = """\
  drafter     {fill[launches]:9,} more launches for its cache, and {guess[launches]:,} for each guess, \
with {guess[host_syncs]:,} host syncs"""
_TIME = "  time        {estimated_seconds:>9}, an estimate from these counts; the hardware's limit is {limit_seconds}"
_UNKNOWN_LOOPS = "  {loops_of_unknown_length:,} loops whose length depends on the input are counted as one trip each"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder, a URL or a config file")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--gpu", choices=GPU_NAMES, help="default: h100")
    parser.add_argument("--devices", type=int, metavar="N", help="default: the fewest that fit")
    parser.add_argument("--tp", type=int, metavar="N", help="default: the best that suits the model")
    parser.add_argument("--sequences", type=int, metavar="N", help="sequences that must run at once (default: 64)")
    parser.add_argument(
        "--context", type=int, metavar="N", help="tokens in each of them (default: 8192, or the model's most)"
    )
    parser.add_argument(
        "--compile", action="store_true", help="compile the real steps for those GPUs, and count what they do"
    )
    add_flags(parser, "model", [ENGINE_ARGS[name] for name in _LOAD_KEYWORDS])


def plan(arguments: argparse.Namespace) -> None:
    from moemesh.engine.planning.plan import plan as make_plan

    load_keywords = given_values(arguments, _LOAD_KEYWORDS)
    report = make_plan(arguments.model, **given_values(arguments, _OWN_KEYWORDS), **load_keywords)
    if arguments.json:
        print(json.dumps(report))
        return

    flags = "".join(f" {flag_name(name)} {shlex.quote(str(value))}" for name, value in load_keywords.items())
    print("\n".join(_paragraphs(report, flags)))


def _paragraphs(report: JsonObject, flags: str) -> Iterator[str]:
    """Yields the report as text. `flags` are those that a load must repeat for the plan to hold."""
    fits = report["fits"]
    yield _VERDICT.format(verdict="fits" if fits else "does not fit", **report)
    if not fits:
        yield f"Why not: {report['problem']}."
    yield from report["notes"]

    formats = " and ".join(report["weight_formats"])
    drafter_bytes = report["drafter_bytes_per_device"]
    drafter = f", of which {_size_text(drafter_bytes)} are the drafter's" if drafter_bytes else ""
    yield _MEMORY.format(formats=formats, drafter=drafter, kinds=_kinds_of_cache(report), **_with_units(report))
    if "host_cache" in report:
        yield _HOST_CACHE.format(**_with_units(report["host_cache"]))
    if fits:
        yield _SPEEDS.format(flags=flags, **report)

    for name, figures in report.get("compiled", {}).items():
        yield _COMPILED.format(name=name, **_with_units(figures))
        if "drafter" in figures:
            yield _DRAFTER.format(**figures["drafter"])
        if fits:
            yield _TIME.format(**_with_units(figures))
        if figures["loops_of_unknown_length"]:
            yield _UNKNOWN_LOOPS.format(**figures)


def _kinds_of_cache(report: JsonObject) -> str:
    """What each kind of cache takes, as the end of a line. It is empty for a model that has only full pages."""
    sizes = report["needed_cache_by_kind"]
    parts = [f"{_size_text(size)} of {kind.replace('_', ' ')}" for kind, size in sizes.items() if size]
    return f": {', '.join(parts)}" if len(parts) > 1 else ""


def _with_units(figures: JsonObject) -> JsonObject:
    """Returns a copy in which sizes and times are text. Their names say which they are."""
    readable = dict(figures)
    for name, value in figures.items():
        if "bytes" in name and not isinstance(value, dict):
            readable[name] = _size_text(value)
        elif name.endswith("_seconds") and value:
            readable[name] = f"{value * 1e3:.1f} ms"
    return readable


def _size_text(byte_count: int) -> str:
    if abs(byte_count) >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    if abs(byte_count) >= 1e6:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e3:.1f} kB"
