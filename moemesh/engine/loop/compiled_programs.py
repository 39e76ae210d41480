"""The programs that `Executor` launches, and the names under which they are kept."""

from collections.abc import Sequence

from jax.stages import Compiled

from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.sampler import Stages


class CompiledPrograms:
    """Each method gives a program that `Programs` describes, and compiles it if this is its first use."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._programs = compiler.programs

    def warm_up(self, buckets: Sequence[Bucket], sampler_stages: Sequence[Stages], *, gathers: bool) -> None:
        """Compiles them all. Only a job on many hosts `gathers`."""
        for bucket in buckets:
            self.forward(bucket)
            for stages in sampler_stages:
                self.sampler(bucket.sequences, stages)
            if gathers:
                self.gather(bucket)
        self.head()
        self.scores()
        self.copy()

    def blank_state(self) -> Compiled:
        return self._compiler.get("the cache", self._programs.lower_blank_state)

    def forward(self, bucket: Bucket) -> Compiled:
        name = f"the {bucket.tokens}-token step"
        if bucket.has_adapters:
            name += " with adapters"
        if bucket.has_runs:
            name += " for guesses"
        return self._compiler.get(name, self._programs.lower_forward, bucket)

    def sampler(self, sequences: int, stages: Stages) -> Compiled:
        name = f"the sampler for {sequences}"
        if stages != Stages.ALL:
            name += f" ({stages.name.lower()})"
        return self._compiler.get(name, self._programs.lower_sampler, sequences, stages)

    def gather(self, bucket: Bucket) -> Compiled:
        return self._compiler.get(f"the {bucket.tokens}-token gather", self._programs.lower_gather, bucket)

    def copy(self) -> Compiled:
        return self._compiler.get("the start from a prefix", self._programs.lower_request_slot_copy)

    def head(self) -> Compiled:
        return self._compiler.get("the output head", self._programs.lower_head)

    def scores(self) -> Compiled:
        return self._compiler.get("the scoring head", self._programs.lower_scores)
