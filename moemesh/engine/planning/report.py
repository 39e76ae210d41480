"""What `moemesh plan` reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

import jax.numpy as jnp

from moemesh.engine.planning.compiled_steps import Phase, StepFigures
from moemesh.engine.planning.fit import Plan, format_shortfall
from moemesh.engine.planning.host_cache import HostCachePlan
from moemesh.engine.planning.roofline import decode_bytes, exchange_bytes_per_token, flops_per_token
from moemesh.model.cache import PAGE_SIZE
from moemesh.model.decoder import Decoder
from moemesh.model.matrix_stack import stacks_of
from moemesh.type_aliases import JsonObject


@dataclass(frozen=True)
class PlanReport:
    """The fields are the keys of `moemesh plan --json`, in their order. docs/plan.md explains them."""

    gpu: str
    devices: int
    tp: int
    max_sequences: int  # in each data row
    sequences: int
    context: int
    fits: bool
    problem: str | None
    weight_formats: list[str]
    memory_bytes_per_device: int  # the next six add up to it
    weight_bytes_per_device: int
    needed_cache_bytes_per_device: int
    adapter_bytes_per_device: int
    workspace_bytes_per_device: int
    reserved_bytes_per_device: int
    free_bytes_per_device: int
    drafter_bytes_per_device: int  # of the weights, those of the draft head or the draft model
    needed_cache_by_kind: dict[str, int]  # its bytes on each device. The tables count as full pages
    cache_tokens: int  # that `load` would make room for, on all devices together
    exchange_bytes_per_token: int
    memory_bound_tokens_per_second: float | None  # what does not fit has no speed
    compute_bound_tokens_per_second: float | None
    notes: list[str]
    host_cache: JsonObject | None  # None without `host_cache_tokens`
    compiled: Mapping[Phase, StepFigures]  # empty unless the steps were compiled

    @classmethod
    def of(cls, plan: Plan, notes: list[str], compiled: Mapping[Phase, StepFigures]) -> Self:
        model = plan.model
        budget = plan.budget
        problem = _problem(plan, compiled)
        fits = problem is None

        pages = plan.sizes.capacity.pages if plan.sizes else 0
        decode_seconds = decode_bytes(model, plan.traffic) / plan.gpu.bandwidth
        memory_bound = plan.traffic.sequences / decode_seconds
        compute_bound = plan.mesh.devices * plan.gpu.flops / flops_per_token(model)
        return cls(
            gpu=plan.gpu.name,
            devices=plan.mesh.devices,
            tp=plan.mesh.tp,
            max_sequences=plan.needed.request_slots,
            sequences=plan.traffic.sequences,
            context=plan.traffic.context,
            fits=fits,
            problem=problem,
            weight_formats=_weight_formats(model),
            memory_bytes_per_device=budget.memory,
            weight_bytes_per_device=budget.weights,
            needed_cache_bytes_per_device=budget.cache,
            adapter_bytes_per_device=budget.adapters,
            workspace_bytes_per_device=budget.workspace,
            reserved_bytes_per_device=budget.reserved,
            free_bytes_per_device=budget.free,
            drafter_bytes_per_device=budget.drafter,
            needed_cache_by_kind={
                "full_pages": budget.cache - budget.windows - budget.states,
                "windows": budget.windows,
                "recurrent_states": budget.states,
            },
            cache_tokens=pages * PAGE_SIZE * plan.mesh.rows,
            exchange_bytes_per_token=round(exchange_bytes_per_token(model)),
            memory_bound_tokens_per_second=memory_bound if fits else None,
            compute_bound_tokens_per_second=compute_bound if fits else None,
            notes=notes,
            host_cache=None if plan.host_cache is None else _host_cache_figures(plan.host_cache),
            compiled=compiled,
        )

    def as_json(self) -> JsonObject:
        """The keys about the host cache and compiled steps are there only if there are any."""
        report = asdict(self)
        del report["compiled"]
        if self.host_cache is None:
            del report["host_cache"]
        if self.compiled:
            report["compiled"] = {phase: step.as_json(fits=self.fits) for phase, step in self.compiled.items()}
            report["peak_bytes_per_device"] = _peak_bytes(self.compiled)
        return report


def _host_cache_figures(host_cache: HostCachePlan) -> JsonObject:
    return {
        "tokens": host_cache.tokens,
        "bytes_per_host": host_cache.host_bytes,
        "staging_bytes_per_device": host_cache.sizes.staging_bytes,
        "bytes_by_kind": dict(host_cache.bytes_by_kind),
        "entries": {kind: pool.entries for kind, pool in host_cache.sizes.pools.items()},
    }


def _problem(plan: Plan, compiled: Mapping[Phase, StepFigures]) -> str | None:
    """A plan that fits by arithmetic may still fail by the compiler's figures."""
    if plan.problem is not None or not compiled:
        return plan.problem
    missing_bytes = _peak_bytes(compiled) - plan.budget.share
    if missing_bytes > 0:
        return f"a compiled step needs {format_shortfall(missing_bytes)} more than JAX has of each device"
    return None


def _peak_bytes(compiled: Mapping[Phase, StepFigures]) -> int:
    return max(step.memory.peak_bytes for step in compiled.values())


def _weight_formats(model: Decoder) -> list[str]:
    """The model's own type, then any that matrices are packed in."""
    codes = {stack.encoding.code for stack in stacks_of(model) if stack.encoding}
    return [jnp.dtype(model.target.dtype).name, *sorted(codes)]
