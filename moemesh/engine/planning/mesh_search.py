"""Chooses the number of devices and the `tp` for a model, where the user has left them open."""

import math
from dataclasses import dataclass, field, replace

from moemesh.engine.planning.drafter import DrafterBlueprint
from moemesh.engine.planning.fit import Plan
from moemesh.engine.planning.roofline import Traffic, decode_bytes
from moemesh.engine.runtime.gpus import GPUS_PER_HOST, Gpu
from moemesh.errors import CapacityError, InputError
from moemesh.model.config import Config
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape

MOST_DEVICES_TRIED = 1024


@dataclass(frozen=True)
class MeshSearch:
    """Builds the model for one mesh after another, and compares the plans."""

    config: Config
    target: Target
    gpu: Gpu
    traffic: Traffic
    given_tp: int | None
    memory_fraction: float | None
    drafter: DrafterBlueprint | None = None
    host_cache_tokens: int = 0
    draft_tokens: int = 0
    refusals: dict[int, str] = field(default_factory=dict, init=False)  # why the model cannot have a tp that was tried
    _largest_plans: dict[int, Plan | None] = field(default_factory=dict, init=False)  # by tp

    def best_on(self, devices: int) -> Plan:
        """The best plan on so many devices. If none fits, the one that comes nearest."""
        return _best(self._plans(devices, self._tp_choices(devices)))

    def best_on_fewest_devices(self) -> Plan:
        """The best plan on the fewest devices that fit, as whole hosts or part of one."""
        for devices in self._device_counts():
            tp_choices = [tp for tp in self._tp_choices(devices) if self._fits_largest_mesh(tp)]
            fitting = [plan for plan in self._plans(devices, tp_choices) if plan.fits]
            if fitting:
                return _best(fitting)
        raise self._nothing_fits()

    def _device_counts(self) -> list[int]:
        """The sizes of mesh to try, smallest first. Each is a multiple of any `tp` that was given."""
        usual = [1, 2, 4, *range(GPUS_PER_HOST, MOST_DEVICES_TRIED + 1, GPUS_PER_HOST)]
        multiples = sorted({math.lcm(count, self.given_tp or 1) for count in usual})
        counts = [count for count in multiples if count <= MOST_DEVICES_TRIED]
        return counts if counts else multiples[:1]

    def _tp_choices(self, devices: int) -> list[int]:
        """Unless `tp` was given, its groups must lie inside a host or consist of whole hosts."""
        if self.given_tp is not None:
            return [self.given_tp]
        host = min(devices, GPUS_PER_HOST)
        divisors = [tp for tp in range(1, devices + 1) if devices % tp == 0]
        return [tp for tp in divisors if host % tp == 0 or tp % host == 0]

    def _fits_largest_mesh(self, tp: int) -> bool:
        """If the model does not, no smaller mesh with this `tp` needs to be tried."""
        if tp not in self._largest_plans:
            devices = max(count for count in self._device_counts() if count % tp == 0)
            self._largest_plans[tp] = self._plan(devices, tp)
        plan = self._largest_plans[tp]
        return plan is not None and plan.fits

    def _plans(self, devices: int, tp_choices: list[int]) -> list[Plan]:
        plans = [self._plan(devices, tp) for tp in tp_choices]
        return [plan for plan in plans if plan is not None]

    def _plan(self, devices: int, tp: int) -> Plan | None:
        """None if this `tp` would split a head or a packed word, and another may work."""
        hosts = devices // GPUS_PER_HOST if devices % GPUS_PER_HOST == 0 else 1
        try:
            target = replace(self.target, mesh=MeshShape(devices, tp, hosts))
            return Plan.of(
                self.config,
                target,
                self.gpu,
                self.traffic,
                self.memory_fraction,
                self.drafter,
                self.host_cache_tokens,
                self.draft_tokens,
            )
        except InputError as error:
            if tp in (self.given_tp, 1):
                raise
            self.refusals[tp] = str(error)
            return None

    def _nothing_fits(self) -> CapacityError:
        nearest = _best([plan for plan in self._largest_plans.values() if plan is not None])
        advice = "Try fewer or shorter sequences"
        if self.given_tp is not None:
            advice += ", or another tp"
        return CapacityError(
            f"the model does not fit with {self.traffic.sequences:,} sequences of {self.traffic.context:,} tokens: "
            f"no mesh of up to {self._device_counts()[-1]:,} devices has room. "
            f"On {nearest.mesh.devices:,} with tp={nearest.mesh.tp}, {nearest.problem}. {advice}"
        )


def _best(plans: list[Plan]) -> Plan:
    """The cheapest of the plans that fit, or else the one that comes nearest to fitting."""
    fitting = [plan for plan in plans if plan.fits]
    if fitting:
        return min(fitting, key=_cost)
    return max(plans, key=_nearness)


def _cost(plan: Plan) -> tuple[int, float]:
    """A tensor group should span as few hosts as it can. After that, a decode step should read as little as it can."""
    hosts_spanned = math.ceil(plan.mesh.tp / GPUS_PER_HOST)
    return hosts_spanned, decode_bytes(plan.model, plan.traffic)


def _nearness(plan: Plan) -> tuple[bool, int]:
    return plan.budget.holds_weights, plan.budget.free
