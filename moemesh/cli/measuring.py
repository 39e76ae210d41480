"""`moemesh bench`, `moemesh plan` and `moemesh selftest`."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from moemesh.cli.flags import PLAN_FLAGS, given, load_engine
from moemesh.errors import MoemeshError

_PLAN = """\
{devices} x {gpu}, tp={tp}: {verdict} with {sequences:,} sequences of {context:,} tokens
On each device
  memory      {memory_bytes_per_device:>9}
  weights     {weight_bytes_per_device:>9}
  cache       {needed_cache_bytes_per_device:>9} for those sequences; all devices have room for {cache_tokens:,} tokens
Exchange      {exchange_bytes_per_token:>9} for each token
Limits, which no real run reaches
  decode      {memory_bound_tokens_per_second:9,.0f} tokens/s, by memory bandwidth
  prefill     {compute_bound_tokens_per_second:9,.0f} tokens/s, by arithmetic"""
_COMPILED = (
    "The {name} step, compiled in {seconds:.0f} s: a peak of {peak_bytes} on each device "
    "(weights {weight_bytes}, cache {cache_bytes}, temporaries {temporary_bytes})"
)


def bench(arguments: argparse.Namespace) -> None:
    from moemesh.engine.bench import Workload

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
    from moemesh.engine import forecast

    def readable(figures: dict[str, Any]) -> dict[str, Any]:
        return {name: _size(value) if "bytes" in name else value for name, value in figures.items()}

    report = forecast.plan(arguments.model, **given(arguments, PLAN_FLAGS))
    if arguments.json:
        print(json.dumps(report))
        return
    print(_PLAN.format(verdict="fits" if report["fits"] else "does not fit", **readable(report)))
    for name, figures in report.get("compiled", {}).items():
        print(_COMPILED.format(name=name, **readable(figures)))


def selftest(arguments: argparse.Namespace) -> None:
    from moemesh import checks
    from moemesh.engine.runtime import find_devices
    from moemesh.engine.selftest import Result, SelfTest
    from moemesh.kernels.selection import select_kernels

    def show(result: Result) -> None:
        verdict = "FAILED" if result.problem else "" if result is ceiling else "ran" if result.error is None else "ok"
        line = f"{result.name:34}{result.version:24}{verdict:7}"
        line += f"{result.seconds * 1e3:9.3f} ms" if result.seconds else " " * 12
        for name, unit in (("bytes_per_second", "GB/s"), ("flops_per_second", "GFLOP/s")):
            if rate := getattr(result, name):
                line += f"{rate / 1e9:11,.1f} {unit} {rate / getattr(ceiling, name):4.0%}"
        if not arguments.json:
            print(line, result.problem or "", flush=True)

    devices = find_devices(arguments.devices)
    scale = (2 if devices[0].platform == "cpu" else 16) if arguments.scale is None else arguments.scale
    kernels = select_kernels(devices[0], "bfloat16", arguments.kernels or "auto")
    test, results = SelfTest(devices, kernels, checks.integer("scale", scale, 1, 32)), []
    show(ceiling := test.ceilings())
    for result in test.results():
        show(result)
        results.append(asdict(result))
    if arguments.json:
        print(json.dumps({"device": devices[0].device_kind, "ceiling": asdict(ceiling), "results": results}))
    if failed := [result["name"] for result in results if result["problem"]]:
        raise MoemeshError(f"the self-test failed for {'; '.join(failed)}")


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"
