"""What `moemesh gpu-check` has found so far, as JSON and as text."""

import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moemesh.diagnostics.logits import Agreement
from moemesh.diagnostics.profile import Profile
from moemesh.diagnostics.selftest import Ceilings, trial_row
from moemesh.diagnostics.speed import Load, Timing
from moemesh.engine.runtime.gpus import GPUS
from moemesh.engine.trials.pool import Result
from moemesh.files import write_json


@dataclass(frozen=True)
class Machine:
    device: str
    platform: str
    jax: str
    fingerprint: str
    kernels: dict[str, str]  # those that `load` chooses before its trials


@dataclass
class Report:
    """Stages add to it from their own threads, so whatever reads a collection here copies it first."""

    folder: Path
    machine: Machine | None = None
    ceilings: Ceilings | None = None
    start_up_trials: list[Result] = field(default_factory=list)
    trials: list[Result] = field(default_factory=list)
    logits: dict[str, Agreement] = field(default_factory=dict)
    timed_model: str = ""
    timings: dict[Load, Timing] = field(default_factory=dict)
    profiles: dict[Load, Profile] = field(default_factory=dict)
    kernels_run: dict[str, dict[str, str]] = field(default_factory=dict)  # by stage
    stage_seconds: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str | None] = field(default_factory=dict)  # with what the child printed
    _saving: threading.Lock = field(default_factory=threading.Lock)

    def save(self) -> None:
        with self._saving:
            write_json(self.folder / "report.json", self.as_json())
            (self.folder / "report.txt").write_text(self.as_text() + "\n")

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine and asdict(self.machine),
            "limits": {name: asdict(limit) for name, limit in self._limits().items()},
            "start_up_trials": [asdict(result) for result in self.start_up_trials.copy()],
            "trials": [asdict(result) for result in self.trials.copy()],
            "logits": {name: asdict(agreement) for name, agreement in self.logits.copy().items()},
            "timed_model": self.timed_model,
            "speed": [self._speed(load) for load in self.timings],
            "kernels_run": self.kernels_run.copy(),
            "stage_seconds": self.stage_seconds.copy(),
            "problems": self.problems.copy(),
        }

    def as_text(self, *, is_brief: bool = False) -> str:
        """The brief form has only each profile's costliest kernels, and no logs."""
        sections = [self._trial_lines(), self._profile_lines(8 if is_brief else None), self._summary_lines()]
        lines = [line for section in sections for line in section]
        for problem, log in self.problems.copy().items():
            lines.append(f"FAILED: {problem}")
            if log and not is_brief:
                lines += [f"    {line}" for line in log.splitlines()]
        return "\n".join(lines)

    def _limits(self) -> dict[str, Ceilings]:
        limits = {"measured": self.ceilings} if self.ceilings else {}
        for gpu in GPUS.values():
            if self.machine and gpu.name == self.machine.device:
                limits["published"] = Ceilings(gpu.bandwidth, gpu.flops)
        return limits

    def _speed(self, load: Load) -> dict[str, Any]:
        timing = self.timings[load]
        profile = self.profiles.get(load)
        shares = {
            name: timing.share_of_limit(limit.bytes_per_second, limit.flops_per_second)
            for name, limit in self._limits().items()
        }
        # XLA launches kernels one by one while it is profiled, so the gaps in the profile itself mean nothing.
        idle = profile and max(1 - profile.busy_seconds / timing.seconds, 0)
        figures = asdict(load) | asdict(timing)
        return figures | {"share_of_limit": shares, "idle_share": idle, "profile": profile and asdict(profile)}

    def _trial_lines(self) -> Iterator[str]:
        if start_up := self.start_up_trials.copy():
            yield f"Start-up trials: {sum(not result.problem for result in start_up)} of {len(start_up)} passed"
        if self.trials:
            yield "Kernels, beside their XLA versions untuned"
        for result in sorted(self.trials, key=lambda result: result.name):
            yield "  " + trial_row(result, self.ceilings)

    def _profile_lines(self, most: int | None) -> Iterator[str]:
        for load, profile in self.profiles.items():
            launches = sum(kernel.calls for kernel in profile.kernels)
            idle = self._speed(load)["idle_share"]
            yield f"Profile of {load.name}: {launches:,.0f} launches in a step; the device is idle for {idle:.0%} of it"
            for kernel in profile.kernels[:most]:
                each = kernel.seconds / kernel.calls
                figures = f"{kernel.seconds * 1e3:8.3f} ms {kernel.calls:6.0f} x {each * 1e6:7.1f} us"
                yield f"  {figures}  {kernel.kernel[:70]}  {'' if most else kernel.source[-100:]}".rstrip()

    def _summary_lines(self) -> Iterator[str]:
        if self.machine:
            yield f"{self.machine.device}, JAX {self.machine.jax}"
        for name, limit in self._limits().items():
            yield f"  {name}: {limit.bytes_per_second / 1e9:,.0f} GB/s, {limit.flops_per_second / 1e12:,.1f} TFLOP/s"
        if self.logits:
            yield "Logits, against the CPU's in float32"
        for name, agreement in sorted(self.logits.items()):
            errors = f"median error {agreement.median_error:.2%}, worst {agreement.worst_error:.2%}"
            verdict = "FAILED" if agreement.problem else "ok"
            yield f"  {name:30}{verdict:7}{errors}; {agreement.routed_alike:.0%} of {agreement.positions} routed alike"
        if self.timings:
            yield f"Steps of {self.timed_model}"
        for load, timing in self.timings.items():
            shares = ", ".join(f"{share:.0%} of {name}" for name, share in self._speed(load)["share_of_limit"].items())
            target = f"; the target is {load.target:.0%}" if load.target else ""
            speed = f"{timing.seconds * 1e3:7.2f} ms {timing.tokens / timing.seconds:8,.0f} tokens/s"
            work = f"{timing.bytes_read / 1e9:.1f} GB and {timing.flops / 1e12:.2f} TFLOP"
            yield f"  {load.name:24}{speed}  limit: {shares}{target}"
            yield f"  {'':24}{work}; {timing.experts_read:.1f} experts a layer; context {timing.context}"
        for stage, versions in self.kernels_run.copy().items():
            yield f"Ran in {stage}: " + ", ".join(f"{operation} {version}" for operation, version in versions.items())
