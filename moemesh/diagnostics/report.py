"""What `moemesh gpu-check` has found so far, as JSON and as text."""

import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from moemesh.diagnostics.ceilings import Ceilings
from moemesh.diagnostics.logits import Agreement
from moemesh.diagnostics.profile import Profile
from moemesh.diagnostics.selftest import trial_row
from moemesh.diagnostics.speed import Scenario, Timing
from moemesh.engine.runtime.gpus import GPUS
from moemesh.engine.trials.pool import TrialResult
from moemesh.files import write_json
from moemesh.type_aliases import JsonObject

KERNELS_IN_BRIEF = 8  # of each profile


@dataclass(frozen=True)
class Machine:
    """The device that is checked."""

    device: str
    platform: str
    jax: str
    fingerprint: str
    kernels: dict[str, str]  # those that `load` chooses before its trials


@dataclass
class Report:
    """The findings. Stages add to them from their own threads, so whatever reads a collection copies it first."""

    folder: Path
    machine: Machine | None = None
    ceilings: Ceilings | None = None
    start_up_trials: list[TrialResult] = field(default_factory=list)
    trials: list[TrialResult] = field(default_factory=list)
    logits: dict[str, Agreement] = field(default_factory=dict)
    timed_model: str = ""
    timings: dict[Scenario, Timing] = field(default_factory=dict)
    profiles: dict[Scenario, Profile] = field(default_factory=dict)
    kernels_run: dict[str, dict[str, str]] = field(default_factory=dict)  # by stage
    stage_seconds: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str | None] = field(default_factory=dict)  # with what the child printed
    _saving: threading.Lock = field(default_factory=threading.Lock)

    def save(self) -> None:
        """Writes report.json and report.txt in the folder."""
        with self._saving:
            write_json(self.folder / "report.json", self.as_json())
            (self.folder / "report.txt").write_text(self.as_text() + "\n")

    def as_json(self) -> JsonObject:
        return {
            "machine": asdict(self.machine) if self.machine else None,
            "limits": {name: asdict(limit) for name, limit in self._limits().items()},
            "start_up_trials": [asdict(result) for result in self.start_up_trials.copy()],
            "trials": [asdict(result) for result in self.trials.copy()],
            "logits": {name: asdict(agreement) for name, agreement in self.logits.copy().items()},
            "timed_model": self.timed_model,
            "speed": [self._speed_as_json(scenario) for scenario in self.timings],
            "kernels_run": self.kernels_run.copy(),
            "stage_seconds": self.stage_seconds.copy(),
            "problems": self.problems.copy(),
        }

    def as_text(self, *, is_brief: bool = False) -> str:
        """The brief form has only each profile's costliest kernels, and no logs."""
        lines = [
            *self._trial_lines(),
            *self._profile_lines(is_brief=is_brief),
            *self._machine_lines(),
            *self._logit_lines(),
            *self._speed_lines(),
            *self._kernel_lines(),
        ]
        for problem, log in self.problems.copy().items():
            lines.append(f"FAILED: {problem}")
            if log and not is_brief:
                lines += [f"    {line}" for line in log.splitlines()]
        return "\n".join(lines)

    def _limits(self) -> dict[str, Ceilings]:
        """The device's rates, as measured and as published, as far as they are known."""
        limits = {"measured": self.ceilings} if self.ceilings else {}
        for gpu in GPUS.values():
            if self.machine and gpu.name == self.machine.device:
                limits["published"] = Ceilings(gpu.bandwidth, gpu.flops)
        return limits

    def _shares_of_limits(self, timing: Timing) -> dict[str, float]:
        return {
            name: timing.share_of_limit(limit.bytes_per_second, limit.flops_per_second)
            for name, limit in self._limits().items()
        }

    def _idle_share(self, scenario: Scenario) -> float:
        """XLA launches kernels one by one while it is profiled, so the step's time is taken from its timing."""
        busy_share = self.profiles[scenario].busy_seconds / self.timings[scenario].seconds
        return max(1 - busy_share, 0)

    def _speed_as_json(self, scenario: Scenario) -> JsonObject:
        timing = self.timings[scenario]
        profile = self.profiles.get(scenario)
        return {
            **asdict(scenario),
            **asdict(timing),
            "share_of_limit": self._shares_of_limits(timing),
            "idle_share": self._idle_share(scenario) if profile else None,
            "profile": asdict(profile) if profile else None,
        }

    def _trial_lines(self) -> Iterator[str]:
        start_up_trials = self.start_up_trials.copy()
        if start_up_trials:
            passed = [result for result in start_up_trials if not result.problem]
            yield f"Start-up trials: {len(passed)} of {len(start_up_trials)} passed"
        if self.trials:
            yield "Kernels, beside their XLA versions untuned"
        for result in sorted(self.trials, key=lambda result: result.name):
            yield "  " + trial_row(result, self.ceilings)

    def _profile_lines(self, *, is_brief: bool) -> Iterator[str]:
        for scenario, profile in self.profiles.items():
            launches = sum(kernel.calls for kernel in profile.kernels)
            idle = f"the device is idle for {self._idle_share(scenario):.0%} of it"
            yield f"Profile of {scenario.name}: {launches:,.0f} launches in a step; {idle}"

            shown = profile.kernels[:KERNELS_IN_BRIEF] if is_brief else profile.kernels
            for kernel in shown:
                seconds_each = kernel.seconds / kernel.calls
                figures = f"{kernel.seconds * 1e3:8.3f} ms {kernel.calls:6.0f} x {seconds_each * 1e6:7.1f} us"
                source = "" if is_brief else kernel.source[-100:]
                yield f"  {figures}  {kernel.kernel[:70]}  {source}".rstrip()

    def _machine_lines(self) -> Iterator[str]:
        if self.machine:
            yield f"{self.machine.device}, JAX {self.machine.jax}"
        for name, limit in self._limits().items():
            yield f"  {name}: {limit.bytes_per_second / 1e9:,.0f} GB/s, {limit.flops_per_second / 1e12:,.1f} TFLOP/s"

    def _logit_lines(self) -> Iterator[str]:
        if self.logits:
            yield "Logits, against the CPU's in float32"
        for name, agreement in sorted(self.logits.items()):
            errors = f"median error {agreement.median_error:.2%}, worst {agreement.worst_error:.2%}"
            verdict = "FAILED" if agreement.problem else "ok"
            yield f"  {name:30}{verdict:7}{errors}; {agreement.routed_alike:.0%} of {agreement.positions} routed alike"

    def _speed_lines(self) -> Iterator[str]:
        if self.timings:
            yield f"Steps of {self.timed_model}"
        for scenario, timing in self.timings.items():
            shares = [f"{share:.0%} of {name}" for name, share in self._shares_of_limits(timing).items()]
            target = f"; the target is {scenario.target:.0%}" if scenario.target else ""
            speed = f"{timing.seconds * 1e3:7.2f} ms {timing.tokens / timing.seconds:8,.0f} tokens/s"
            work = f"{timing.bytes_read / 1e9:.1f} GB and {timing.flops / 1e12:.2f} TFLOP"
            yield f"  {scenario.name:24}{speed}  limit: {', '.join(shares)}{target}"
            yield f"  {'':24}{work}; {timing.experts_read:.1f} experts a layer; context {timing.context}"

    def _kernel_lines(self) -> Iterator[str]:
        for stage, versions in self.kernels_run.copy().items():
            listed = [f"{operation} {version}" for operation, version in versions.items()]
            yield f"Ran in {stage}: {', '.join(listed)}"
