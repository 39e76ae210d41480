"""The public `TrainableHead`: a draft head for any model, as a function. The loss and the loop are the caller's."""

import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from moemesh import checks
from moemesh.convert.matching import bind_weights
from moemesh.convert.safetensors import write_file
from moemesh.errors import InputError, brief
from moemesh.files import new_folder
from moemesh.model.cache import PAGE_SIZE
from moemesh.model.config import MAX_SIZE
from moemesh.model.function import Model
from moemesh.model.heads.plain import plain_head, plain_head_config
from moemesh.model.layers import Vocabulary
from moemesh.model.weights import Scope, Target
from moemesh.model.whole_sequences import whole_sequences
from moemesh.sharding.mesh import MeshShape

type Params = dict[str, Array]  # by the names of their tensors in the head's folder


class TrainableHead:
    """A new draft head for a model: one layer of attention and a dense MLP. It runs on the model's first device.

    Args:
        intermediate_size: of the MLP; by default the model's hidden size.
    """

    def __init__(self, model: Model, *, intermediate_size: int | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model must be `engine.model` or what load_model returns, not {brief(model)}")
        if model.mesh.is_multi_process:
            raise InputError("a head is trained on one host, but this model spans several")
        if intermediate_size is not None:
            intermediate_size = checks.integer("intermediate_size", intermediate_size, 1, MAX_SIZE)
        self._model = model
        self._config = plain_head_config(model, intermediate_size)
        self._head = plain_head(Scope(Target(model.target.dtype, kernels=model.target.kernels)), self._config)
        self._mesh = MeshShape().build(model.mesh.local_devices[:1])
        self._shapes = {binding.name(0): binding.tensor_shape for binding in bind_weights(self._head)}

    def init(self, seed: int = 0) -> Params:
        """Makes new parameters in float32. The final norm starts as the model's, whose output head reads it."""
        random = np.random.default_rng(checks.integer("seed", seed, 0, 2**64 - 1))
        params = {}
        for name, shape in sorted(self._shapes.items()):
            params[name] = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.5 / math.sqrt(shape[1]), shape)
        params["mtp.norm.weight"] = np.asarray(self._model.norm.for_kernels(jnp.float32).gains[0])
        return {name: jnp.asarray(values, jnp.float32) for name, values in params.items()}

    def vocabulary(self, token_ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """float32 [tokens, hidden] twice: these tokens' embeddings, and the rows of the model's output head.

        Hidden states times those rows are the tokens' logits, before any cap.
        """
        ids = np.asarray(token_ids)
        vocab = self._model.vocab_size
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not ((ids >= 0) & (ids < vocab)).all():
            raise InputError(f"token_ids must be a list of integers from 0 to {vocab - 1}, not {brief(token_ids)}")
        model = self._model
        tables = (model.embed_tokens, model.embed_tokens if model.lm_head is None else model.lm_head)
        embeddings, rows = _rows_of(*nnx.split(tables), ids.astype(np.int32), model.mesh)
        return np.asarray(embeddings), model.logit_scale * np.asarray(rows)

    def __call__(self, params: Params, states: Array, embeddings: Array) -> Array:
        """From the model's last hidden state at t and the embedding of token t + 1, its guess of the state at t + 1.

        All three are [batch, tokens, hidden]. The result may be passed as `states` again, to guess further.
        """
        self._check(params)
        hidden = self._model.hidden_size
        if states.shape != embeddings.shape or states.ndim != 3 or states.shape[2] != hidden or not states.size:
            shapes = f"{list(states.shape)} and {list(embeddings.shape)}"
            raise InputError(f"states and embeddings must both be [batch, tokens, {hidden}], not {shapes}")
        tokens = states.shape[1]
        padding = ((0, 0), (0, -tokens % PAGE_SIZE), (0, 0))
        run = jax.shard_map(self._run, mesh=self._mesh, in_specs=P(), out_specs=P(), check_vma=False)
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            return jax.jit(run)(params, jnp.pad(states, padding), jnp.pad(embeddings, padding))[:, :tokens]

    def export(self, params: Params, folder: str | os.PathLike[str]) -> Path:
        """Writes a new folder, which `load(speculate="mtp", draft_model=folder)` reads."""
        self._check(params)
        tensors = {name: np.asarray(values).astype(self._model.target.dtype) for name, values in params.items()}
        for name, values in tensors.items():
            if not np.isfinite(values).all():
                raise InputError(f"{name} has values that are not finite")
        with new_folder(folder) as draft:
            (draft / "config.json").write_text(json.dumps(self._config.fields, indent=1) + "\n", encoding="utf-8")
            write_file(draft / "model.safetensors", tensors)
        return Path(folder).expanduser()

    def _run(self, params: Params, states: Array, embeddings: Array) -> Array:
        head = nnx.clone(self._head)
        for binding in bind_weights(head):
            binding.weight.set_value(params[binding.name(0)].astype(binding.weight.buffer.dtype)[None])
        batch = whole_sequences(jnp.zeros(states.shape[:2], jnp.int32), adapters=None, steering=None)
        output = head.forward_whole(batch, jax.lax.collapse(embeddings, 0, 2), jax.lax.collapse(states, 0, 2))
        return output.hidden.reshape(states.shape)

    def _check(self, params: Params) -> None:
        if not isinstance(params, Mapping) or {name: jnp.shape(x) for name, x in params.items()} != self._shapes:
            raise InputError("params must have the names and shapes that this head's init() gives")


@partial(jax.jit, static_argnums=(0, 3))
def _rows_of(
    graph: nnx.GraphDef[tuple[Vocabulary, Vocabulary]], variables: nnx.State, ids: Array, mesh: Mesh
) -> tuple[Array, Array]:
    """The output head may be quantised, so its rows are read as its products with the identity."""
    arrays, structure = jax.tree.flatten(variables)

    def on_each_device(shards: list[Array], ids: Array) -> tuple[Array, Array]:
        embedding, output = nnx.merge(graph, jax.tree.unflatten(structure, shards))
        embeddings = embedding.embed(ids)  # [tokens, hidden]
        hidden = embeddings.shape[1]
        columns = output.score(jnp.eye(hidden), jnp.int32(hidden), is_training=True)  # [hidden, vocab]
        return embeddings, columns[:, ids].T

    specs = [variable.buffer.spec for _, variable in nnx.to_flat_state(variables)]
    return jax.shard_map(on_each_device, mesh=mesh, in_specs=(specs, P()), out_specs=P(), check_vma=False)(arrays, ids)
