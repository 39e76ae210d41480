"""`moemesh plan`: whether a model fits some GPUs, and how fast it could at best be, from its config alone."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moemesh import checks
from moemesh.convert.hub import ModelFiles
from moemesh.defaults import DTYPES, EXCHANGES, PADDED
from moemesh.engine import runtime
from moemesh.engine.gpus import GPUS, GPUS_PER_HOST, Gpu, absent_gpus
from moemesh.engine.inputs import SMALLEST_GPU_BUCKET, make_buckets
from moemesh.engine.loading import read_config
from moemesh.engine.sizing import Limits, Sizes, cache_bytes, choose_sizes, weight_bytes
from moemesh.engine.step import Programs
from moemesh.engine.step_counts import Counts, count_program
from moemesh.engine.xla_dump import compile_and_dump
from moemesh.errors import CapacityError, InputError
from moemesh.files import read_json_object
from moemesh.kernels.selection import select_kernels
from moemesh.model.batch import PAGE_SIZE, Capacity
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import build_model
from moemesh.model.matrix import matrices_of
from moemesh.model.moe import SparseMoE
from moemesh.model.weights import Target, weight_buffers
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import MAX_SLOTS

MOST_DEVICES_TRIED = 1024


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
class Forecast:
    model: Decoder
    gpu: Gpu
    traffic: Traffic
    sizes: Sizes | None  # as `load` would choose them; None if not even one sequence fits

    @classmethod
    def of(cls, config: Config, target: Target, gpu: Gpu, traffic: Traffic) -> "Forecast":
        model = build_model(config, target)
        traffic = replace(traffic, context=min(traffic.context, model.max_context))
        seats, free = math.ceil(traffic.sequences / target.mesh.rows), int(gpu.memory * runtime.GPU_MEMORY_FRACTION)
        try:
            return cls(model, gpu, traffic, choose_sizes(model, Limits(max_sequences=seats), free, on_cpu=False))
        except CapacityError:
            return cls(model, gpu, traffic, None)

    @property
    def mesh(self) -> MeshShape:
        return self.model.target.mesh

    @property
    def needed(self) -> Capacity:
        seats, context = math.ceil(self.traffic.sequences / self.mesh.rows), self.traffic.context
        return Capacity(seats * math.ceil(context / PAGE_SIZE), PAGE_SIZE, seats, context)

    @property
    def fits(self) -> bool:
        return self.sizes is not None and self.sizes.capacity.pages >= self.needed.pages

    def report(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu.name,
            "devices": self.mesh.devices,
            "tp": self.mesh.tp,
            "sequences": self.traffic.sequences,
            "context": self.traffic.context,
            "fits": self.fits,
            "memory_bytes_per_device": self.gpu.memory,
            "weight_bytes_per_device": weight_bytes(self.model),
            "needed_cache_bytes_per_device": cache_bytes(self.model, self.needed),
            "cache_tokens": self.sizes.capacity.pages * PAGE_SIZE * self.mesh.rows if self.sizes else 0,
            "exchange_bytes_per_token": round(exchange_bytes_per_token(self.model)),
            "memory_bound_tokens_per_second": self.traffic.sequences
            * self.gpu.bandwidth
            / decode_bytes(self.model, self.traffic),
            "compute_bound_tokens_per_second": self.mesh.devices * self.gpu.flops / flops_per_token(self.model),
        }

    def compile(self, config: Config) -> Iterator[tuple[str, CompiledStep]]:
        """The decode step and the largest prefill step, with the cache that `load` would make."""
        assert self.sizes is not None
        devices, target = absent_gpus(self.mesh.devices, self.gpu), self.model.target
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
    gpu: str = "h100",
    devices: int | None = None,
    tp: int | None = None,
    dtype: str = "bfloat16",
    redundant_experts: int = 0,
    exchange: str = PADDED,
    sequences: int = Traffic.sequences,
    context: int = Traffic.context,
    compile: bool = False,
) -> dict[str, Any]:
    """What `moemesh plan --json` prints. `model` may also be the path of a config file."""
    card = GPUS[checks.choice("gpu", gpu, GPUS)]
    traffic = Traffic(checks.integer("sequences", sequences, 1, 2**16), checks.integer("context", context, 1))
    spare = checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2)
    target = Target(jnp.dtype(checks.choice("dtype", dtype, DTYPES)), redundant_experts=spare)
    target = replace(target, exchange=checks.choice("exchange", exchange, EXCHANGES))
    is_file = os.path.isfile(model)  # noqa: PTH113 (Path's version raises for a name that is too long)
    config = Config(read_json_object(Path(model)), str(model)) if is_file else read_config(ModelFiles.find(model))
    forecast = _choose_mesh(config, target, card, traffic, devices, tp)
    report = forecast.report()
    if compile and forecast.sizes:
        report["compiled"], start = {}, time.perf_counter()
        for name, step in forecast.compile(config):
            report["compiled"][name] = {**forecast.step_figures(name, step), "seconds": time.perf_counter() - start}
            start = time.perf_counter()
        report["peak_bytes_per_device"] = max(step["peak_bytes"] for step in report["compiled"].values())
        report["fits"] &= report["peak_bytes_per_device"] <= card.memory * runtime.GPU_MEMORY_FRACTION
    return report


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
    mesh, total = model.target.mesh, float(weight_bytes(model))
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
        experts, top_k = moe.router.experts, moe.router.rule.top_k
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
) -> Forecast:
    """The fewest devices that fit, as whole hosts or part of one; and on them, the `tp` with the least to read."""
    counts = [1, 2, 4, *range(GPUS_PER_HOST, MOST_DEVICES_TRIED + 1, GPUS_PER_HOST)]
    if tp is not None:
        counts = sorted({math.lcm(count, checks.integer("tp", tp, 1, runtime.MAX_DEVICES)) for count in counts})
    forecasts: list[Forecast] = []
    for count in counts if devices is None else [checks.integer("devices", devices, 1, runtime.MAX_DEVICES)]:
        forecasts = []
        hosts = count // GPUS_PER_HOST if count % GPUS_PER_HOST == 0 else 1
        for size in [size for size in (1, 2, 4, 8) if count % size == 0] if tp is None else [tp]:
            try:
                forecasts.append(Forecast.of(config, replace(target, mesh=MeshShape(count, size, hosts)), gpu, traffic))
            except InputError:  # this `tp` does not suit the model
                if size in (tp, 1):
                    raise
        if fitting := [forecast for forecast in forecasts if forecast.fits]:
            return min(fitting, key=lambda forecast: decode_bytes(forecast.model, forecast.traffic))
    if devices is None:
        raise CapacityError(
            f"no mesh of up to {counts[-1]} devices fits; try a larger tp, or fewer or shorter sequences"
        )
    return forecasts[-1]
