"""`moemesh bench`, `moemesh selftest` and `moemesh gpu-check`."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

from moemesh import checks
from moemesh.cli.flags import add_flags, add_load_flags, load_engine
from moemesh.defaults import CHECK_STAGES
from moemesh.engine.arguments import ENGINE_ARGS
from moemesh.errors import InputError, MoemeshError


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16], metavar="N", help="default: 1 16")
    parser.add_argument("--prompt-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="the median is shown (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_load_flags(parser)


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


def add_selftest_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=int, metavar="N", help="of the inputs (default: 16, and 2 on CPU)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_flags(parser, "model and mesh", [ENGINE_ARGS["devices"], ENGINE_ARGS["kernels"]])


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

    failed = [result["name"] for result in results if result["problem"]]
    if failed:
        raise MoemeshError(f"the self-test failed for {'; '.join(failed)}")


def add_gpu_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stages", nargs="+", choices=CHECK_STAGES, default=CHECK_STAGES, help="default: all")
    parser.add_argument("--layers", type=int, metavar="N", help="of the timed model (default: all 48)")
    parser.add_argument("--out", default="gpu-check", metavar="FOLDER", help="for the report (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="scale everything down, so that it runs on a CPU")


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
        first_problem = next(iter(report.problems))
        raise MoemeshError(f"the check failed: {first_problem}")
