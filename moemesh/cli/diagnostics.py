"""`moemesh bench`, `moemesh plan`, `moemesh selftest` and `moemesh gpu-check`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from moemesh import checks
from moemesh.cli.flags import LOAD_FLAGS, given, load_engine
from moemesh.defaults import GPU_NAMES
from moemesh.errors import InputError, MoemeshError

_AS_FOR_LOAD = {name: LOAD_FLAGS[name] for name in ("revision", "dtype", "quantize", "redundant_experts", "exchange")}
PLAN_FLAGS: dict[str, dict[str, Any]] = {
    "gpu": {"choices": GPU_NAMES, "help": "default: h100"},
    "devices": {"type": int, "help": "default: the fewest that fit"},
    "tp": {"type": int, "help": "default: the best that suits the model"},
    "sequences": {"type": int, "help": "sequences that must run at once (default: 64)"},
    "context": {"type": int, "help": "tokens in each of them (default: 8192, or the model's most)"},
    **_AS_FOR_LOAD,
    "compile": {"action": "store_true", "help": "compile the real steps for those GPUs, and count what they do"},
}
_VERDICT = "{devices} x {gpu}, tp={tp}: {verdict} with {sequences:,} sequences of {context:,} tokens"
_MEMORY = """\
On each device
  memory      {memory_bytes_per_device:>9}, of which
  weights     {weight_bytes_per_device:>9} in {formats}
  cache       {needed_cache_bytes_per_device:>9} for those sequences
  adapters    {adapter_bytes_per_device:>9} kept for LoRA
  workspace   {workspace_bytes_per_device:>9} kept for a step's temporaries
  reserved    {reserved_bytes_per_device:>9} outside JAX's share
  free        {free_bytes_per_device:>9}
All devices together have room for {cache_tokens:,} tokens of cache
Exchange      {exchange_bytes_per_token:>9} for each token"""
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
_TIME = "  time        {estimated_seconds:>9}, an estimate from these counts; the hardware's limit is {limit_seconds}"
_UNKNOWN_LOOPS = "  {loops_of_unknown_length:,} loops whose length depends on the input are counted as one trip each"


def bench(arguments: argparse.Namespace) -> None:
    from moemesh.diagnostics.bench import Workload

    workloads = [
        Workload(size, arguments.prompt_tokens, arguments.new_tokens, arguments.runs) for size in arguments.batch
    ]
    with load_engine(arguments) as engine:
        results = [workload.measure(engine) for workload in workloads]
        if arguments.json:
            print(json.dumps({"kernels": engine.stats().kernels, "results": results}))
            return
        print(f"{engine}\nkernels: {engine.stats().kernels}\nbatch  prefill tokens/s  decode tokens/s")
        for result in results:
            print("{batch:5}  {prefill_tokens_per_second:16.1f}  {decode_tokens_per_second:15.1f}".format(**result))


def plan(arguments: argparse.Namespace) -> None:
    from moemesh.engine.planning.plan import plan as make_plan

    report = make_plan(arguments.model, **given(arguments, PLAN_FLAGS))
    flags = "".join(f" --{name.replace('_', '-')} {value}" for name, value in given(arguments, _AS_FOR_LOAD).items())
    print(json.dumps(report) if arguments.json else "\n".join(_plan_as_text(report, flags)))


def _plan_as_text(report: dict[str, Any], flags: str) -> Iterator[str]:
    """`flags` are those that a load must repeat for the plan to hold."""
    yield _VERDICT.format(verdict="fits" if report["fits"] else "does not fit", **report)
    if not report["fits"]:
        yield f"Why not: {report['problem']}."
    yield from report["notes"]
    yield _MEMORY.format(formats=" and ".join(report["weight_formats"]), **_readable(report))
    if report["fits"]:
        yield _SPEEDS.format(flags=flags, **report)
    for name, figures in report.get("compiled", {}).items():
        yield _COMPILED.format(name=name, **_readable(figures))
        if report["fits"]:
            yield _TIME.format(**_readable(figures))
        if figures["loops_of_unknown_length"]:
            yield _UNKNOWN_LOOPS.format(**figures)


def _readable(figures: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: _size(value) for name, value in figures.items() if "bytes" in name}
    times = {name: f"{value * 1e3:.1f} ms" for name, value in figures.items() if name.endswith("_seconds") and value}
    return figures | sizes | times


def selftest(arguments: argparse.Namespace) -> None:
    from moemesh.diagnostics.ceilings import measure_ceilings
    from moemesh.diagnostics.selftest import SelfTest, trial_row

    test = SelfTest.on_these_devices(arguments.devices, arguments.kernels or "auto", arguments.scale)
    ceilings = measure_ceilings(test.scale)
    if not arguments.json:
        print(f"Ceilings: {ceilings.bytes_per_second / 1e9:,.1f} GB/s, {ceilings.flops_per_second / 1e12:.2f} TFLOP/s")
    results = []
    for result in test.results():
        results.append({"name": result.name, **asdict(result)})
        if not arguments.json:
            print(trial_row(result, ceilings), result.problem or "", flush=True)
    if arguments.json:
        print(json.dumps({"device": test.devices[0].device_kind, "ceiling": asdict(ceilings), "results": results}))
    if failed := [result["name"] for result in results if result["problem"]]:
        raise MoemeshError(f"the self-test failed for {'; '.join(failed)}")


def gpu_check(arguments: argparse.Namespace) -> None:
    from moemesh.diagnostics.gpu_check import GpuCheck
    from moemesh.diagnostics.report import Report

    layers = None if arguments.layers is None else checks.integer("layers", arguments.layers, 1, 48)
    report = Report(Path(arguments.out))
    try:
        report.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {arguments.out}: {error.strerror}") from None
    GpuCheck(report, arguments.stages, layers, arguments.small, tell=partial(print, flush=True)).run()
    print(f"\n{report.as_text(is_brief=True)}\nThe whole report is {report.folder / 'report.txt'}")
    if report.problems:
        raise MoemeshError(f"the check failed: {next(iter(report.problems))}")


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if abs(count) >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"
