"""`moemesh gpu-check`. This process never opens the GPU: each stage runs in children, which may crash or hang."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from moemesh.diagnostics.ceilings import Ceilings, measure_ceilings
from moemesh.diagnostics.logits import SMALL_MODELS, Candidate, Reference, SmallModel
from moemesh.diagnostics.report import Machine, Report
from moemesh.diagnostics.selftest import GPU_SCALE, MOST_CHILDREN
from moemesh.diagnostics.shapes import QWEN3_30B_A3B, KernelVersions
from moemesh.diagnostics.speed import Stopwatch, standard_scenarios
from moemesh.engine.runtime.child_process import ONLY_THE_MEMORY_IN_USE, Child, ChildError
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
from moemesh.engine.runtime.devices import find_devices, gpu_advice
from moemesh.engine.trials.pool import TrialPool, TrialResult, spare_children
from moemesh.engine.trials.startup import Passes, fingerprint
from moemesh.errors import MoemeshError
from moemesh.kernels.selection import MOSAIC, XLA, select_kernels
from moemesh.type_aliases import JsonObject

CALL_SECONDS = 300
MOST_START_UP_CHILDREN = 8
SMALL_QWEN: JsonObject = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "num_experts": 16,
    "vocab_size": 1024,
    "head_dim": 16,
}


class Probe:
    """Looks at the first device, from a child."""

    def machine(self) -> Machine:
        (device,) = find_devices(1)
        versions = select_kernels(device, "bfloat16").versions
        return Machine(device.device_kind, device.platform, jax.__version__, fingerprint(device), versions)

    def ceilings(self, scale: int) -> Ceilings:
        return measure_ceilings(scale)


@dataclass(frozen=True)
class GpuCheck:
    """Runs the stages and fills the report. A stage that fails is noted there, and the others still run."""

    report: Report
    stages: Collection[str]
    layers: int | None = None  # of the timed model
    is_small: bool = False
    tell: Callable[[str], object] = print  # is given a line as each stage ends

    def run(self) -> None:
        enable_compilation_cache()
        machine = self._probe_machine()
        self._try_at_start_up(machine)
        with ThreadPoolExecutor() as threads:  # these stages mostly compile
            models = SMALL_MODELS if "logits" in self.stages else ()
            comparisons = [threads.submit(self._compare_logits, model) for model in models]
            if "kernels" in self.stages:
                self._time_kernels(machine)
            for comparison in comparisons:
                comparison.result()
        if "speed" in self.stages:
            self._time_steps()

    def _probe_machine(self) -> Machine:
        try:
            with Child[Probe](ONLY_THE_MEMORY_IN_USE) as child:
                child.create(Probe)
                machine = child.call(Probe.machine, seconds=CALL_SECONDS)
                if machine.platform != "gpu" and not self.is_small:
                    advice = gpu_advice() or "Use --small for a scaled-down check"
                    raise MoemeshError(f"JAX finds no GPU. {advice}")
                self.report.machine = machine
                with self._stage("ceilings"):
                    self.report.ceilings = child.call(Probe.ceilings, self._scale, seconds=CALL_SECONDS)
        except ChildError as error:
            raise MoemeshError(f"the process that looks for a GPU {error}") from None
        return machine

    def _try_at_start_up(self, machine: Machine) -> None:
        """Runs the trials that `load` would. Passes are remembered, so the later stages' engines skip them."""
        passes = Passes(machine.fingerprint)
        versions = {operation: version for operation, version in machine.kernels.items() if version == MOSAIC}
        if "kernels" not in self.stages:
            versions = {operation: MOSAIC for operation in versions if not passes.has(operation, MOSAIC)}
        if versions:
            with self._stage("start-up trials"):
                pool = TrialPool(versions, children=spare_children(MOST_START_UP_CHILDREN))
                self._run_pool(pool, self.report.start_up_trials)
                passes.add(versions, self.report.start_up_trials)

    def _time_kernels(self, machine: Machine) -> None:
        versions = {operation: version for operation, version in machine.kernels.items() if version != XLA}
        with self._stage("kernels"):
            pool = TrialPool(versions, self._scale, is_timed=True, children=spare_children(MOST_CHILDREN))
            self._run_pool(pool, self.report.trials)

    def _run_pool(self, pool: TrialPool, results: list[TrialResult]) -> None:
        for result in pool.results():
            results.append(result)
            if result.problem:
                self._fail(f"{result.name}, at scale {pool.scale}, {result.problem}", result.log)
            self.report.save()

    def _compare_logits(self, model: SmallModel) -> None:
        stage = f"logits, {model.name}"
        with (
            self._stage(stage),
            ThreadPoolExecutor() as threads,
            Child[Reference]({"JAX_PLATFORMS": "cpu"}) as reference,
            Child[Candidate](ONLY_THE_MEMORY_IN_USE) as candidate,
        ):
            reference_created = threads.submit(reference.create, Reference, model)
            candidate.create(Candidate, model)
            observed = candidate.call(Candidate.observe, seconds=CALL_SECONDS)
            kernels = candidate.call(Candidate.kernels, seconds=CALL_SECONDS)
            self._note_kernels(stage, kernels)

            reference_created.result()
            for phase, observations in observed.items():
                agreement = reference.call(Reference.compare, observations, seconds=CALL_SECONDS)
                self.report.logits[f"{model.name}: {phase}"] = agreement
                if agreement.problem:
                    self._fail(f"{stage}, {phase}: {agreement.problem}")

    def _time_steps(self) -> None:
        config = dict(QWEN3_30B_A3B)
        description = "Qwen3-30B-A3B's shape"
        scenarios = standard_scenarios()
        if self.is_small:
            config |= SMALL_QWEN
            description += ", scaled down"
            scenarios = standard_scenarios(batch=4, step_tokens=16, decode_steps=64)
        if self.layers:
            config["num_hidden_layers"] = self.layers
        report = self.report
        report.timed_model = f"{description}, {config['num_hidden_layers']} layers"

        with Child[Stopwatch]({}) as child:
            is_loaded = False
            with self._stage("loading the timed model"):
                child.create(Stopwatch, config, scenarios)
                is_loaded = True
            if not is_loaded:
                return

            for scenario in scenarios:
                with self._stage(f"speed, {scenario.name}"):
                    report.timings[scenario] = child.call(Stopwatch.time, scenario, seconds=CALL_SECONDS)
                    kernels = child.call(Stopwatch.kernels, seconds=CALL_SECONDS)
                    self._note_kernels("speed", kernels)

            # Only now, since the profiler may leave launches slower.
            for scenario in list(report.timings):
                with self._stage(f"profile, {scenario.name}"):
                    report.profiles[scenario] = child.call(Stopwatch.profile, scenario, seconds=CALL_SECONDS)

    def _note_kernels(self, stage: str, kernels: KernelVersions) -> None:
        """Records which kernels a stage ran. One that `load` replaced with XLA is a failure."""
        assert self.report.machine is not None
        expected = self.report.machine.kernels
        replaced = [operation for operation in expected if kernels.chosen[operation] != expected[operation]]
        if replaced and stage not in self.report.kernels_run:
            self._fail(f"{stage}: XLA replaced the kernels for {', '.join(replaced)}")
        self.report.kernels_run[stage] = kernels.ran

    @property
    def _scale(self) -> int:
        return 1 if self.is_small else GPU_SCALE

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Notes a child's failure and goes on. The report is saved either way."""
        start = time.perf_counter()
        try:
            yield
        except ChildError as error:
            self._fail(f"{name} {error}", error.log)
        self.report.stage_seconds[name] = time.perf_counter() - start
        self.report.save()
        self.tell(f"{name} took {self.report.stage_seconds[name]:.0f} s")

    def _fail(self, problem: str, log: str | None = None) -> None:
        self.report.problems[problem] = log
        self.tell(f"FAILED: {problem}")
