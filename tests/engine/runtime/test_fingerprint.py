import abc
import threading
import types
from dataclasses import dataclass, field
from functools import partial, wraps
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.runtime.fingerprint import Fingerprints, Unsure, without
from moemesh.kernels import rounding

SCALE = 2
TABLE = {"offset": 1}


def helper(x):
    return x * SCALE + TABLE["offset"]


@dataclass
class Block:
    width: int = 4
    gains: np.ndarray = field(default_factory=lambda: np.ones(3), compare=False, repr=False)
    calls: int = 0

    def __call__(self, x):
        import os

        return jax.lax.neg(helper(x)) * rounding.ceil_div(self.width, 2) * int(os.environ.get("BLOCK_GAIN", "1"))


def fingerprints(common=None):
    return Fingerprints(common, stand_ins={Block: lambda block: without(block, "calls")}, follows_imports=False)


CHANGES = {
    "a field": lambda patch, block: patch.setattr(block, "width", 5),
    "a field's type": lambda patch, block: patch.setattr(block, "width", 4.0),
    "a new attribute": lambda patch, block: patch.setattr(block, "extra", None, raising=False),
    "an array, in place": lambda patch, block: block.gains.fill(2),
    "a method": lambda patch, block: patch.setattr(Block, "__call__", lambda self, x: x),
    "a function's code": lambda patch, block: patch.setattr(helper, "__code__", (lambda x: x).__code__),
    "a constant": lambda patch, block: patch.setitem(globals(), "SCALE", 3),
    "a table, in place": lambda patch, block: patch.setitem(TABLE, "offset", 2),
    "a module's function": lambda patch, block: patch.setattr(rounding, "ceil_div", rounding.round_up),
    "a library's function": lambda patch, block: patch.setattr(jax.lax, "neg", lambda x: x),
    "one of its others": lambda patch, block: patch.setattr(jax.lax, "neg", jax.lax.abs),
    "the environment": lambda patch, block: patch.setenv("BLOCK_GAIN", "2"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_common", [False, True])
def test_whatever_a_call_could_read_changes_its_hash(monkeypatch, change, is_common):
    block = Block()
    hashes = fingerprints(block if is_common else None)
    before = hashes.of(partial(block, 1))
    CHANGES[change](monkeypatch, block)
    assert hashes.of(partial(block, 1)) != before


def test_equal_objects_have_one_hash_whatever_is_ignored_or_out_of_reach(monkeypatch):
    before = fingerprints(Block()).of(1)
    monkeypatch.setattr(jax.lax, "abs", None)
    monkeypatch.setenv("UNRELATED", "1")
    assert fingerprints(Block(calls=9)).of(1) == before


def test_hashing_changes_nothing():
    call = partial(Block(), 1)
    assert fingerprints().of(call) == fingerprints().of(call)


def test_closures_defaults_and_wrapped_functions_are_told_apart():
    def scaled(gain):
        return lambda x: gain * x

    calls = [scaled(1), scaled(2), scaled(True), scaled("1"), lambda x=1: x, lambda x=2: x]
    calls += [jax.jit(scaled(1)), jax.jit(scaled(2)), jnp.float32, jnp.bfloat16, jnp.add, jnp.multiply]
    calls += [jax.ShapeDtypeStruct((2,), dtype) for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2)]
    calls += [jax.tree.structure({name: 1}) for name in "ab"]
    calls += [wraps(helper)(partial(helper, x)) for x in (1, 2)]
    assert len({fingerprints().of(call) for call in calls}) == len(calls)


def test_classes_that_name_pythons_modules_but_are_not_theirs_are_told_apart():
    made = [type("Family", (abc.ABC,), {"gain": gain}) for gain in (1, 2)]
    made += [types.new_class("Family", (base,)) for base in (Block, object)]
    assert {kind.__module__ for kind in made} == {"abc", "types"}
    assert len({fingerprints().of(kind()) for kind in made}) == 4


def imports_a_neighbour_with_the_name_of_a_library():
    from .types import gain

    return gain


def imports_a_stranger():
    import yaml

    return yaml


@pytest.mark.parametrize("hidden", [threading.Lock, lambda: jnp.ones(2), lambda: iter(x for x in "ab"), Mock])
def test_state_that_cannot_be_read_gives_no_hash(hidden):
    with pytest.raises(Unsure):
        fingerprints().of(Block(gains=hidden()))


def test_code_that_imports_an_unknown_module_gives_no_hash():
    with pytest.raises(Unsure, match="imports yaml"):
        fingerprints().of(imports_a_stranger)
    with pytest.raises(Unsure, match=r"imports \.types"):
        fingerprints().of(imports_a_neighbour_with_the_name_of_a_library)
