"""`moemesh plan`: whether a model fits some GPUs, and how fast it could at best be, from its config alone."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moemesh import checks
from moemesh.convert.config_file import read_config
from moemesh.convert.finding import find_files
from moemesh.defaults import DTYPES, EXCHANGES, MAX_DEVICES, MAX_SLOTS, PADDED
from moemesh.engine.planning.memory_budget import Budget
from moemesh.engine.planning.sizing import GPU_STEP_TOKENS, Limits, Sizes, choose_sizes, weight_bytes
from moemesh.engine.planning.step_counts import Counts, count_program
from moemesh.engine.planning.xla_dump import compile_and_dump
from moemesh.engine.runtime.gpus import GPUS, GPUS_PER_HOST, Gpu, absent_gpus
from moemesh.engine.step.inputs import SMALLEST_GPU_BUCKET, make_buckets
from moemesh.engine.step.programs import Programs
from moemesh.errors import CapacityError, InputError
from moemesh.files import read_json_object
from moemesh.kernels.selection import select_kernels
from moemesh.model.batch import PAGE_SIZE, Capacity
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.matrix import matrices_of
from moemesh.model.moe import SparseMoE
from moemesh.model.quantization import check_quantization_files
from moemesh.model.weights import Target, weight_buffers
from moemesh.sharding.mesh import MeshShape

MOST_DEVICES_TRIED = 1024
SPEEDS = ("memory_bound_tokens_per_second", "compute_bound_tokens_per_second")
STEP_TIMES = ("limit_seconds", "estimated_seconds")


@dataclass(frozen=True)
class Traffic:
    """What there must be room for."""

    sequences: int = 64
    context: int = 8192  # tokens in each


@dataclass(frozen=True)
class CompiledStep:
    forward: jax.stages.Compiled
    tokens: int  # in each data row
    forward_counts: Counts
    sampler_counts: Counts  # with every option on


@dataclass(frozen=True)
class Plan:
    model: Decoder
    gpu: Gpu
    traffic: Traffic

    @classmethod
    def of(cls, config: Config, target: Target, gpu: Gpu, traffic: Traffic) -> "Plan":
        model = build_model(config, target)
        if traffic.context > model.max_context:
            raise InputError(f"context={traffic.context} is more than the model's {model.max_context} positions")
        return cls(model, gpu, traffic)

    @property
    def mesh(self) -> MeshShape:
        return self.model.target.mesh

    @property
    def needed(self) -> Capacity:
        request_slots = math.ceil(self.traffic.sequences / self.mesh.rows)
        context = self.traffic.context
        return Capacity(request_slots * math.ceil(context / PAGE_SIZE), PAGE_SIZE, request_slots, context)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(self.model, self.gpu.memory, self.needed)

    @cached_property
    def sizes(self) -> Sizes | None:
        """As `load` would choose them; None if it would refuse."""
        try:
            return choose_sizes(
                self.model, Limits(max_sequences=self.needed.request_slots), self.budget.share, on_cpu=False
            )
        except CapacityError:
            return None

    @property
    def problem(self) -> str | None:
        """Why it does not fit."""
        budget = self.budget
        if not budget.holds_weights:
            return f"each device is {_amount(-budget.free)} short, and has no room even for its weights"
        if budget.free < 0:
            return f"each device is {_amount(-budget.free)} short; the weights fit, but not the cache"
        if self.needed.request_slots > GPU_STEP_TOKENS:
            return (
                f"each data row would run {self.needed.request_slots:,} sequences, and a step takes {GPU_STEP_TOKENS:,}"
            )
        return None

    @property
    def fits(self) -> bool:
        return self.problem is None

    def report(self) -> dict[str, Any]:
        model = self.model
        budget = self.budget
        step_seconds = decode_bytes(model, self.traffic) / self.gpu.bandwidth
        report = {
            "gpu": self.gpu.name,
            "devices": self.mesh.devices,
            "tp": self.mesh.tp,
            "max_sequences": self.needed.request_slots,
            "sequences": self.traffic.sequences,
            "context": self.traffic.context,
            "fits": True,
            "problem": None,
            "weight_formats": _weight_formats(model),
            "memory_bytes_per_device": budget.memory,
            "weight_bytes_per_device": budget.weights,
            "needed_cache_bytes_per_device": budget.cache,
            "adapter_bytes_per_device": budget.adapters,
            "workspace_bytes_per_device": budget.workspace,
            "reserved_bytes_per_device": budget.reserved,
            "free_bytes_per_device": budget.free,
            "cache_tokens": self.sizes.capacity.pages * PAGE_SIZE * self.mesh.rows if self.sizes else 0,
            "exchange_bytes_per_token": round(exchange_bytes_per_token(model)),
            "memory_bound_tokens_per_second": self.traffic.sequences / step_seconds,
            "compute_bound_tokens_per_second": self.mesh.devices * self.gpu.flops / flops_per_token(model),
        }
        return _not_fitting(report, self.problem) if self.problem else report

    def compile(self, config: Config) -> Iterator[tuple[str, CompiledStep]]:
        """The decode step and the largest prefill step, with the cache that `load` would make."""
        assert self.sizes is not None
        devices = absent_gpus(self.mesh.devices, self.gpu)
        target = self.model.target
        model = build_model(config, replace(target, kernels=select_kernels(devices[0], target.dtype)))
        programs = Programs(model, self.mesh.build(devices), self.sizes.capacity, model.vocab_size)
        buckets = make_buckets(self.sizes.step_tokens, self.sizes.sequences, smallest=SMALLEST_GPU_BUCKET)
        decode = next(bucket for bucket in buckets if bucket.tokens >= self.sizes.sequences)

        @cache
        def sampler_counts(sequences: int) -> Counts:
            return count_program(compile_and_dump(programs.lower_sampler(sequences))[1], self.mesh.devices)

        for name, bucket in (("decode", decode), ("prefill", buckets[-1])):
            forward, dump = compile_and_dump(programs.lower_forward(bucket))
            counts = count_program(dump, self.mesh.devices)
            yield name, CompiledStep(forward, bucket.tokens, counts, sampler_counts(bucket.sequences))

    def step_figures(self, name: str, step: CompiledStep) -> dict[str, float]:
        """The decode step has the traffic's sequences. The prefill step has one chunk in each data row."""
        model = self.model
        if name == "decode":
            tokens = self.traffic.sequences
            bytes_read = decode_bytes(model, self.traffic)
        else:
            tokens = step.tokens * self.mesh.rows
            bytes_read = decode_bytes(model, Traffic(self.mesh.rows, step.tokens), experts_read=model.moe_shape[1])
        flops = tokens * flops_per_token(model) / self.mesh.devices
        limit = max(bytes_read / self.gpu.bandwidth, flops / self.gpu.flops)
        counts = step.forward_counts + step.sampler_counts
        return {
            "tokens": tokens,
            **memory_figures(step.forward),
            **asdict(counts),
            "sampler_launches": step.sampler_counts.launches,
            "launches_per_layer": step.forward_counts.launches / model.depth,
            "bytes_to_other_hosts_per_layer": step.forward_counts.bytes_to_other_hosts / model.depth,
            "limit_seconds": limit,
            "estimated_seconds": limit + counts.overhead_seconds(self.gpu),
        }


def plan(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    gpu: str = "h100",
    devices: int | None = None,
    tp: int | None = None,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    redundant_experts: int = 0,
    exchange: str = PADDED,
    sequences: int = Traffic.sequences,
    context: int | None = None,
    compile: bool = False,
) -> dict[str, Any]:
    """What `moemesh plan --json` prints; docs/plan.md has the keys. `model` may also be the path of a config file."""
    card = GPUS[checks.choice("gpu", gpu, GPUS)]
    checks.integer("sequences", sequences, 1, 2**16)
    target = Target(
        jnp.dtype(checks.choice("dtype", dtype, DTYPES)),
        redundant_experts=checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2),
        exchange=checks.choice("exchange", exchange, EXCHANGES),
        quantize=None if quantize is None else checks.choice("quantize", quantize, ["int8"]),
    )
    config = _find_config(model, revision)
    whole = build_model(config, target)

    notes = []
    if context is None:
        context = min(Traffic.context, whole.max_context)
        if context < Traffic.context:
            notes.append(f"The context is the model's longest, {context:,} tokens, not the usual {Traffic.context:,}.")
    if quantize and not whole.moe:
        notes.append(f"quantize={quantize} changes nothing, because this model has no experts.")
    traffic = Traffic(sequences, checks.integer("context", context, 1))
    forecast = _choose_mesh(config, target, card, traffic, devices, tp)
    if forecast.mesh.tp > GPUS_PER_HOST:
        notes.append(f"With tp={forecast.mesh.tp}, every layer's sums cross the network; the limits leave that out.")
    if compile and not forecast.sizes:
        notes.append("Nothing was compiled, because the model would not load.")

    report = forecast.report() | {"notes": notes}
    return _with_compiled_steps(report, forecast, config) if compile and forecast.sizes else report


def _find_config(model: str | os.PathLike[str], revision: str | None) -> Config:
    if not os.path.isfile(os.path.expanduser(model)):  # noqa: PTH111, PTH113 (Path's versions raise for some names)
        files = find_files(model, revision=revision)
        check_quantization_files(files.folder, files.label)
        return read_config(files)
    if revision is not None:
        raise InputError(f"revision is for a hub id, and {model} is a file")
    path = Path(model).expanduser()
    for prefix in ("", f"{path.stem}."):  # in a folder of many models' configs, the files are named after them
        check_quantization_files(path.parent, lambda name: str(path.with_name(name)), prefix)
    return Config(read_json_object(path), str(model))


def _with_compiled_steps(report: dict[str, Any], forecast: Plan, config: Config) -> dict[str, Any]:
    steps = {}
    start = time.perf_counter()
    for name, step in forecast.compile(config):
        steps[name] = {**forecast.step_figures(name, step), "seconds": time.perf_counter() - start}
        start = time.perf_counter()
    peak = max(step["peak_bytes"] for step in steps.values())
    report = report | {"compiled": steps, "peak_bytes_per_device": peak}
    problem = forecast.problem
    if problem is None and peak > forecast.budget.share:
        problem = f"a compiled step needs {_amount(peak - forecast.budget.share)} more than JAX has of each device"
    return _not_fitting(report, problem) if problem else report


def _not_fitting(report: dict[str, Any], problem: str) -> dict[str, Any]:
    """What cannot run has no speed."""
    changes: dict[str, Any] = {"fits": False, "problem": problem, **dict.fromkeys(SPEEDS)}
    if "compiled" in report:
        changes["compiled"] = {name: step | dict.fromkeys(STEP_TIMES) for name, step in report["compiled"].items()}
    return report | changes


def _weight_formats(model: Decoder) -> list[str]:
    """The model's own type, then any that matrices are packed in."""
    codes = {matrix.encoding.code for matrix in matrices_of(model) if matrix.encoding}
    return [jnp.dtype(model.target.dtype).name, *sorted(codes)]


def _amount(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def memory_figures(program: jax.stages.Compiled) -> dict[str, int]:
    """XLA's own, for one device. The cache is what the program updates in place."""
    memory: Any = program.memory_analysis()
    held = memory.argument_size_in_bytes
    updated = memory.alias_size_in_bytes
    return {
        "weight_bytes": held - updated,
        "cache_bytes": updated,
        "temporary_bytes": memory.temp_size_in_bytes,
        "peak_bytes": held + memory.temp_size_in_bytes + memory.output_size_in_bytes - updated,
    }


def decode_bytes(model: Decoder, traffic: Traffic, experts_read: float | None = None) -> float:
    """What a decode step must read on each device: every weight in use, and the cache.

    `experts_read` is the number that a layer's tokens choose among them; by default, that of even routing.
    """
    mesh = model.target.mesh
    total = float(weight_bytes(model))
    if model.lm_head is not None:
        total -= model.embed_tokens.weight.buffer.shard_bytes(mesh)
    for moe in _moe_layers(model):
        idle = (1 - moe.router.rule.top_k / moe.router.experts) ** traffic.sequences
        chosen = (1 - idle) * moe.router.experts if experts_read is None else experts_read
        used = chosen / (moe.experts.slots_per_device * mesh.devices)
        total -= (1 - used) * sum(buffer.shard_bytes(mesh) for buffer in weight_buffers(moe.experts))
    for mixer in model.mixers:
        indexer = getattr(mixer, "indexer", None)
        seen = min(traffic.context, indexer.budget * indexer.pool) if indexer else traffic.context
        one = jax.tree.leaves(mixer.cache_buffers(Capacity(math.ceil(seen / PAGE_SIZE), PAGE_SIZE, 1, seen)))
        total += traffic.sequences / mesh.rows * sum(buffer.shard_bytes(mesh) for buffer in one)
    return total


def flops_per_token(model: Decoder) -> float:
    """Of the layers' matrices alone. Attention over the context and the output head come on top."""

    def count(module: nnx.Module) -> int:
        return sum(matrix.weights_each for matrix in matrices_of(module))

    return 2 * (count(model) + sum((moe.router.rule.top_k - 1) * count(moe.experts) for moe in _moe_layers(model)))


def exchange_bytes_per_token(model: Decoder) -> float:
    """Out and back through all layers, between different devices, if routing is even."""
    devices = model.target.mesh.devices
    hosts = model.target.mesh.hosts
    total = 0.0
    for moe in _moe_layers(model):
        experts = moe.router.experts
        top_k = moe.router.rule.top_k
        is_spared = math.comb(experts - math.ceil(experts / devices), top_k) / math.comb(experts, top_k)
        within_hosts = (devices - hosts) * (1 if model.target.exchange == PADDED else 1 - is_spared)
        rows = hosts - 1 + within_hosts  # whole buffers cross the network
        row_bytes = 2 * moe.experts.width * jnp.dtype(model.target.dtype).itemsize + 8 * top_k  # slots and weights
        total += len(moe.scope.layers) * rows * row_bytes
    return total


def _moe_layers(model: Decoder) -> list[SparseMoE]:
    return [module for module in model.feed_forwards if isinstance(module, SparseMoE)]


def _choose_mesh(
    config: Config, target: Target, gpu: Gpu, traffic: Traffic, devices: int | None, tp: int | None
) -> Plan:
    """The fewest devices that fit, as whole hosts or part of one, and the best `tp` on them."""
    if tp is not None:
        checks.integer("tp", tp, 1, MAX_DEVICES)

    def forecast_on(count: int, size: int) -> Plan | None:
        hosts = count // GPUS_PER_HOST if count % GPUS_PER_HOST == 0 else 1
        try:
            return Plan.of(config, replace(target, mesh=MeshShape(count, size, hosts)), gpu, traffic)
        except InputError:  # this `tp` would split a head, or a packed word
            if size in (tp, 1):
                raise
            return None

    def forecasts_on(count: int, sizes: list[int]) -> list[Plan]:
        return [forecast for size in sizes if (forecast := forecast_on(count, size))]

    if devices is not None:
        checks.integer("devices", devices, 1, MAX_DEVICES)
        return _best(forecasts_on(devices, [tp] if tp else _tensor_sizes(devices)))

    counts = [1, 2, 4, *range(GPUS_PER_HOST, MOST_DEVICES_TRIED + 1, GPUS_PER_HOST)]
    counts = sorted({math.lcm(count, tp or 1) for count in counts})
    counts = [count for count in counts if count <= MOST_DEVICES_TRIED] or counts[:1]
    # For each `tp`, the largest mesh. If that does not fit, no smaller one needs to be built.
    largest: dict[int, Plan | None] = {}

    def may_fit(size: int) -> bool:
        if size not in largest:
            largest[size] = forecast_on(max(count for count in counts if count % size == 0), size)
        forecast = largest[size]
        return forecast is not None and forecast.fits

    for count in counts:
        sizes = list(filter(may_fit, [tp] if tp else _tensor_sizes(count)))
        if fitting := [forecast for forecast in forecasts_on(count, sizes) if forecast.fits]:
            return _best(fitting)
    nearest = _best([forecast for forecast in largest.values() if forecast])
    raise CapacityError(
        f"the model does not fit with {traffic.sequences:,} sequences of {traffic.context:,} tokens: no mesh of up to "
        f"{counts[-1]:,} devices has room. On {nearest.mesh.devices:,} with tp={nearest.mesh.tp}, {nearest.problem}. "
        f"Try fewer or shorter sequences{', or another tp' if tp else ''}"
    )


def _tensor_sizes(devices: int) -> list[int]:
    """Those whose groups lie inside a host, or consist of whole hosts."""
    host = min(devices, GPUS_PER_HOST)
    return [tp for tp in range(1, devices + 1) if devices % tp == 0 and (host % tp == 0 or tp % host == 0)]


def _best(forecasts: list[Plan]) -> Plan:
    """Of those that fit, the one with the least to read among those whose tensor groups span the fewest hosts.

    If none does, the one that comes nearest.
    """

    def cost(forecast: Plan) -> tuple[int, float]:
        return math.ceil(forecast.mesh.tp / GPUS_PER_HOST), decode_bytes(forecast.model, forecast.traffic)

    def nearness(forecast: Plan) -> tuple[bool, int]:
        return forecast.budget.holds_weights, forecast.budget.free

    fitting = [forecast for forecast in forecasts if forecast.fits]
    return min(fitting, key=cost) if fitting else max(forecasts, key=nearness)
