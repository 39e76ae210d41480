import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.tensor_group import columns_to_share, join_shares, share_as_part, sum_parts, sum_parts_and_shares
from tests.sharding.test_exchange import on_mesh

GROUP = MeshShape(3, tp=3)
WHOLE = np.random.default_rng(0).standard_normal((6, 6), np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_shares_are_joined_alone_or_as_parts_of_a_sum(dtype, axis):
    def join_both_ways(share):
        return join_shares(share[0], 5, dtype, axis)[None], sum_parts(share_as_part(share[0], 5, axis), dtype)[None]

    results = on_mesh(join_both_ways, GROUP)(np.stack(np.split(WHOLE, 3, axis)))

    want = WHOLE.take(range(5), axis).astype(dtype).astype(np.float32)
    for result in results:
        np.testing.assert_array_equal(result, np.stack(3 * [want]), strict=True)


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_parts_and_shares_add_up_and_on_a_cpu_alike_for_every_token(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    parts = np.repeat(WHOLE[:3, None], 5, axis=1)  # [devices, tokens, width], with all tokens the same
    shares = np.broadcast_to(WHOLE[3], (3, 2, 6))

    add = on_mesh(lambda part, share: sum_parts_and_shares(part[0], share[0], jnp.float32)[None], GROUP)
    results = np.asarray(add(parts, shares))

    np.testing.assert_allclose(results, np.broadcast_to(WHOLE[:4].sum(0), (3, 5, 6)), atol=1e-6)
    assert (results == results[0, 0]).all() == (platform == "cpu")


def test_columns_become_shares_of_the_tokens_where_neither_divides_evenly():
    columns = np.concatenate(np.split(WHOLE[:4], 3, axis=1))
    shares = on_mesh(lambda own: columns_to_share(own, 5, jnp.float32), GROUP)(columns)
    np.testing.assert_array_equal(shares, np.pad(WHOLE[:4, :5], ((0, 2), (0, 0))))
