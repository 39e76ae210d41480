"""Compiles a plan's real steps for GPUs that need not be present, and gives XLA's figures for them."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Literal, Self

import jax

from moemesh.engine.planning.fit import Plan
from moemesh.engine.planning.roofline import Traffic, decode_bytes, flops_per_token
from moemesh.engine.planning.step_counts import Counts, count_program
from moemesh.engine.planning.xla_dump import compile_and_dump
from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.engine.step.draft_programs import DraftPrograms, guess_sizes
from moemesh.engine.step.inputs import SMALLEST_GPU_BUCKET, Bucket, make_buckets
from moemesh.engine.step.programs import Programs
from moemesh.engine.step.sampler import Stages
from moemesh.kernels.selection import select_kernels
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.heads.head import DraftHead
from moemesh.type_aliases import JsonObject

type Phase = Literal["decode", "prefill"]


@dataclass(frozen=True)
class DraftCounts:
    """What a drafter adds to a step."""

    fill: Counts  # of its cache. A draft model needs none after a decode
    guess: Counts  # the first, which no later one exceeds, sampled with filters


@dataclass(frozen=True)
class CompiledStep:
    phase: Phase
    forward: jax.stages.Compiled
    tokens: int  # in each data row
    forward_counts: Counts
    sampler_counts: Counts  # with every option on
    draft_counts: DraftCounts | None
    compile_seconds: float


def compile_steps(plan: Plan, config: Config) -> Iterator[CompiledStep]:
    """Compiles the decode step and then the largest prefill step, with the cache that `load` would make."""
    sizes = plan.sizes
    assert sizes is not None, "a model that would not load has no steps"
    start = time.perf_counter()

    devices = absent_gpus(plan.mesh.devices, plan.gpu)
    kernels = select_kernels(devices[0], plan.model.target.dtype)
    model = build_model(config, replace(plan.model.target, kernels=kernels))
    blueprint = plan.drafter_blueprint
    drafter = None if blueprint is None else blueprint.build(model)
    programs = Programs(model, plan.mesh.build(devices), sizes.capacity, model.vocab_size, drafter=drafter)

    has_window = model.window is not None
    buckets = make_buckets(sizes.step_tokens, sizes.entries, has_window=has_window, smallest=SMALLEST_GPU_BUCKET)
    bucket_by_phase: dict[Phase, Bucket] = {
        "decode": next(bucket for bucket in buckets if bucket.tokens >= sizes.sequences),
        "prefill": buckets[-1],
    }

    def count(lowered: jax.stages.Lowered) -> Counts:
        _, dump = compile_and_dump(lowered)
        return count_program(dump, plan.mesh.devices)

    @cache
    def count_sampler(sequences: int) -> Counts:
        return count(programs.lower_sampler(sequences))

    draft_counts: dict[Phase, DraftCounts] = {}
    if drafter is not None:
        draft_programs = DraftPrograms(programs, drafter, plan.draft_tokens, sizes.entries)
        sequences = guess_sizes(sizes.sequences, is_gpu=True)[-1]
        guess = count(draft_programs.lower_guess(sequences, Stages.FILTERS, takes_in_kept=drafter.is_recurrent))
        for phase, bucket in bucket_by_phase.items():
            if isinstance(drafter, DraftHead):
                fill = count(draft_programs.lower_head_fill(bucket))
            else:
                fill = count(draft_programs.lower_model_fill(bucket)) if phase == "prefill" else Counts()
            draft_counts[phase] = DraftCounts(fill, guess)

    for phase, bucket in bucket_by_phase.items():
        forward, dump = compile_and_dump(programs.lower_forward(bucket))
        forward_counts = count_program(dump, plan.mesh.devices)
        sampler_counts = count_sampler(bucket.sequences)
        seconds = time.perf_counter() - start
        yield CompiledStep(
            phase, forward, bucket.tokens, forward_counts, sampler_counts, draft_counts.get(phase), seconds
        )
        start = time.perf_counter()


@dataclass(frozen=True)
class ProgramMemory:
    """XLA's own account of a program's memory on one device."""

    weight_bytes: int
    cache_bytes: int  # what the program updates in place
    temporary_bytes: int
    peak_bytes: int

    @classmethod
    def of(cls, program: jax.stages.Compiled, drafter_bytes: int) -> Self:
        """A drafter's weights are on the device too, though they are no argument of the program."""
        analysis = program.memory_analysis()
        assert analysis is not None
        arguments = analysis.argument_size_in_bytes + drafter_bytes
        updated = analysis.alias_size_in_bytes
        temporaries = analysis.temp_size_in_bytes
        new_results = analysis.output_size_in_bytes - updated
        return cls(
            weight_bytes=arguments - updated,
            cache_bytes=updated,
            temporary_bytes=temporaries,
            peak_bytes=arguments + temporaries + new_results,
        )


@dataclass(frozen=True)
class StepFigures:
    """What one step costs each device, the sampler included. docs/plan.md explains the figures."""

    tokens: int  # in all data rows
    memory: ProgramMemory
    counts: Counts
    sampler_launches: int
    draft_counts: DraftCounts | None
    launches_per_layer: float
    bytes_to_other_hosts_per_layer: float
    limit_seconds: float
    estimated_seconds: float
    compile_seconds: float

    @classmethod
    def of(cls, step: CompiledStep, plan: Plan) -> Self:
        """The decode step has the traffic's sequences. The prefill step has one chunk in each data row."""
        model = plan.model
        if step.phase == "decode":
            tokens = plan.traffic.sequences
            bytes_read = decode_bytes(model, plan.traffic)
        else:
            tokens = step.tokens * plan.mesh.rows
            _, all_experts = model.moe_shape
            bytes_read = decode_bytes(model, Traffic(plan.mesh.rows, step.tokens), experts_read=all_experts)

        flops = tokens * flops_per_token(model) / plan.mesh.devices
        limit_seconds = max(bytes_read / plan.gpu.bandwidth, flops / plan.gpu.flops)
        counts = step.forward_counts + step.sampler_counts
        return cls(
            tokens=tokens,
            memory=ProgramMemory.of(step.forward, plan.budget.drafter),
            counts=counts,
            sampler_launches=step.sampler_counts.launches,
            draft_counts=step.draft_counts,
            launches_per_layer=step.forward_counts.launches / model.depth,
            bytes_to_other_hosts_per_layer=step.forward_counts.bytes_to_other_hosts / model.depth,
            limit_seconds=limit_seconds,
            estimated_seconds=limit_seconds + counts.overhead_seconds(plan.gpu),
            compile_seconds=step.compile_seconds,
        )

    def as_json(self, *, fits: bool) -> JsonObject:
        """A step of a plan that does not fit cannot run, so it is given no time."""
        return {
            "tokens": self.tokens,
            **asdict(self.memory),
            **asdict(self.counts),
            "sampler_launches": self.sampler_launches,
            "launches_per_layer": self.launches_per_layer,
            "bytes_to_other_hosts_per_layer": self.bytes_to_other_hosts_per_layer,
            "limit_seconds": self.limit_seconds if fits else None,
            "estimated_seconds": self.estimated_seconds if fits else None,
            "seconds": self.compile_seconds,
            **({} if self.draft_counts is None else {"drafter": asdict(self.draft_counts)}),
        }
