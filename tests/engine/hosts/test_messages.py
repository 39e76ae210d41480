"""The form of messages in bytes."""

import dataclasses
import threading
from multiprocessing import Pipe

import jax.numpy as jnp
import numpy as np
import pytest

from moemesh.engine.hosts import host_copies, messages, orders
from moemesh.engine.hosts.cluster import Cluster

ROWS = np.arange(12, dtype=np.int32).reshape(2, 6)
CHANGES = [
    orders.UpdateFromFiles("owner/name"),
    orders.UpdateFromArrays(
        {"a": np.ones((2, 3), jnp.bfloat16), "b": ROWS.T, "scalar": np.array(1.5, np.float32), "empty": ROWS[:0]},
        {"c": orders.ArrayType("float32", [4, 5])},
    ),
    orders.LoadAdapter("naïve\nname", "folder"),
    orders.LoadAdapterArrays("name", {"q_proj.a": orders.ArrayType("float32", [2, 8, 40])}, 16.0),
    orders.UnloadAdapter("name"),
    orders.BeginRebalance(),
]
MESSAGES = [
    orders.RunForward(3, ROWS, gathers=True),
    orders.RunSampler(3, ROWS, ROWS.astype(np.uint32) + 2**31),
    orders.RunSampler(0, None, None),
    orders.AcceptRuns(ROWS, depth=3),
    orders.FeedDrafter(1, ROWS),
    orders.CopyRequestSlots(ROWS),
    host_copies.SaveToHost(7, "page", ROWS, ROWS),
    host_copies.FetchFromHost(8, "window", ROWS),
    host_copies.WriteFetched(8, "state", ROWS),
    orders.ComputeLogits(np.full((1, 2, 3), 0.1, np.float32)),
    orders.ComputeScores(np.full((2, 6, 3), 0.1, np.float32), ROWS, ROWS.astype(np.float32), ROWS),
    orders.WarmUp(),
    orders.SetSleep(-1, frees_cache=True, offloads_weights=False),
    *(orders.StageChange(7, change, "0" * 40) for change in CHANGES),
    orders.CommitChange(),
    orders.DiscardChange(),
    orders.MoveExperts([0, 5], ROWS),
    orders.CallModel([], {"top_k": 2, "trace": True}, 60, {"up": [orders.ArrayType("float32", [2, 3])]}, []),
    messages.Hello(1),
    messages.Gathered([None, 2**40, {"name": [1]}]),
    messages.StageReply(7, None, {"part": 99}),
    messages.CaughtUp(),
    messages.Copied(7),
    messages.Closed(),
    messages.Lost("of a test"),
]


def comparable(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), comparable(vars(value))
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    return value


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_arrives_as_it_was_sent(message):
    assert comparable(messages.decode(messages.encode(message))) == comparable(message)


def test_every_message_and_every_change_is_among_those_cases():
    assert set(map(type, MESSAGES)) == set(messages.classes_of(messages.Message))
    assert set(map(type, CHANGES)) == set(messages.classes_of(orders.Change))


@pytest.mark.parametrize("name", ["__class__", "__array__"])
def test_a_tensor_may_have_any_name(name):
    """A follower that cannot decode an order hears no later one, so the job would hang and not refuse the update."""
    message = orders.StageChange(7, orders.UpdateFromArrays({name: ROWS}, {name: orders.ArrayType("int8", [1])}), None)
    assert comparable(messages.decode(messages.encode(message))) == comparable(message)


def test_no_other_class_is_sent_or_built():
    with pytest.raises(TypeError, match="a range cannot be sent"):
        messages.encode(messages.Gathered([range(3)]))
    with pytest.raises(KeyError, match="Path"):
        messages.decode(b'{"__class__": "Path", "fields": {}}\n')


def test_the_leader_waits_for_the_last_follower_and_takes_no_other_message():
    pipes = {process: Pipe() for process in (1, 2)}
    leader = Cluster(0, {process: ends[0] for process, ends in pipes.items()})
    followers = [Cluster(process, {0: ends[1]}) for process, ends in pipes.items()]
    waiting = threading.Thread(target=leader.wait_for_followers, daemon=True)
    waiting.start()
    try:
        for follower in followers:
            waiting.join(0.1)
            assert waiting.is_alive()
            follower.send(messages.StageReply(7, None, {}))
            follower.wait_for_followers()
        waiting.join(30)
        assert not waiting.is_alive() and set(leader.stage_replies(7)) == {1, 2}
    finally:
        for cluster in (leader, *followers):
            cluster.close()
