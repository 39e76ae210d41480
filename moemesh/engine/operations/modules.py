"""What the engine does with a user's module: it serves its weights, or saves them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np

from moemesh.convert.model_tensors import ModelTensors, placement_of
from moemesh.convert.modules import check_same_tensors, checked_module, variables_of
from moemesh.convert.saving import SavedHead, check_folder, write_model
from moemesh.convert.template import Template
from moemesh.engine.hosts.orders import UpdateFromArrays
from moemesh.engine.live.changes import PendingChange
from moemesh.engine.live.module_update import UpdateFromModule
from moemesh.engine.loop.worker import Worker
from moemesh.errors import InputError
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Weight


@dataclass(frozen=True)
class Saver:
    """Saves models in the form of the engine's checkpoint. It holds up no request, and no change."""

    template: Template | None  # None on many hosts
    progress: bool | None
    lend_head: Callable[[], SavedHead | None]

    def save(self, folder: str | os.PathLike[str], module: object, lend_model: Callable[[], Decoder]) -> Path:
        """Without a module, it saves the one from `lend_model`."""
        check_folder(folder)
        if self.template is None:
            raise InputError(
                "an engine on many hosts cannot save a model, since process 0 holds only its own share; "
                "use moemesh.load_model and moemesh.save_model, which run in every process"
            )
        model = checked_module(lend_model() if module is None else module)
        return write_model(folder, model, self.template, self.progress, self.lend_head())


def module_change(worker: Worker, module: object, *, aborts: bool, label: str | None) -> PendingChange:
    """Takes the arrays that the module has now. Their values are checked when the change is staged."""
    worker.check_running()
    live = worker.weights.model
    model = checked_module(module)
    programs = worker.runner.compiler.programs
    if programs.mesh.is_multi_process:
        raise InputError(
            "an engine on many hosts cannot take a module, since only process 0 has it; "
            "give update_weights a checkpoint, or arrays under a checkpoint's names"
        )

    if _layout(model) != _layout(live):  # it is of another mesh, and is cut up again on the host
        check_same_tensors(model, live)
        tensors = ModelTensors(model, worker.weights.published_tensors())
        return PendingChange(UpdateFromArrays(dict(tensors), {}), aborts=aborts, label=label)

    stacks = {}
    for (path, variable), wanted in zip(variables_of(model).items(), programs.weights, strict=True):
        if isinstance(variable, Weight):
            stacks[path] = _conformed(worker, variable.get_value(), wanted)
    return PendingChange(UpdateFromModule({}, {}, placement_of(model)), stacks, aborts=aborts, label=label)


def _layout(model: Decoder) -> list[object]:
    """All that decides what each element of each array means, but for the placement."""
    layout: list[object] = [model.target.mesh]
    for path, variable in variables_of(model).items():
        layout.append((path, variable.buffer.axes, variable.origin if isinstance(variable, Weight) else None))
    return layout


def _conformed(worker: Worker, array: jax.Array | np.ndarray, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    """The array in the engine's type and sharding. It is the array itself if it has both."""
    sharding = wanted.sharding
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):  # the check for infinities follows
            return jax.device_put(np.array(array, wanted.dtype), sharding)  # a copy, since its owner can change it

    if array.dtype != wanted.dtype:
        array = array.astype(wanted.dtype)
    if array.sharding.is_equivalent_to(sharding, array.ndim):
        return array
    if not isinstance(array.sharding, jax.NamedSharding) or array.sharding.mesh != sharding.mesh:
        return worker.call(partial(jax.device_put, array, sharding))

    # `jax.device_put` would go through the host. This has collectives, which only the engine's thread may launch.
    reshard = jax.jit(jax.lax.stop_gradient, out_shardings=sharding).lower(array).compile()
    return worker.call(partial(reshard, array))
