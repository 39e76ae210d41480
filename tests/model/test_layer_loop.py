import jax
import jax.numpy as jnp
import pytest

from moemesh.model.layer_loop import for_each_layer


@pytest.mark.parametrize("kinds", [[0], [0, 1, 1], [1, 0, 1, 0, 0, 1], [0, 1, 1, 2, 1, 1, 1, 2, 2, 0, 2, 1]])
def test_runs_each_layer_in_order_and_traces_each_kind_once(kinds):
    traced = []

    def run(kind, layer, state):
        traced.append(kind)
        count, log = state
        return count + 1, log.at[count].set(jnp.array([layer, kind]))

    _, log = jax.jit(lambda: for_each_layer(kinds, run, (jnp.int32(0), jnp.zeros((len(kinds), 2), int))))()
    assert log.tolist() == [list(pair) for pair in enumerate(kinds)]
    assert sorted(traced) == sorted(set(kinds))
