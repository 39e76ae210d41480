"""Trials of kernels that go wrong in each way. Child processes import this."""

import os
import time

import jax
import numpy as np

from moemesh.kernels.selection import XLA
from moemesh.kernels.trials.trial import Trial


def trial(operation, case, on_host):
    def double(x, version):
        return 2 * x if version == XLA else jax.pure_callback(on_host, jax.typeof(x), x)

    return Trial(operation, case, double, (np.arange(8, dtype=np.float32),), bytes_moved=64)


def refuse(x, version):
    if version != XLA:
        raise NotImplementedError("no such layout")
    return x


def trials(scale):
    yield trial("route", "crashes", lambda x: os.kill(os.getpid(), 9))
    yield trial("route", "works", lambda x: x + x)
    yield trial("plan", "hangs", lambda x: time.sleep(600))
    yield trial("attention", "is wrong", lambda x: 3 * x)
    yield Trial("delta_rule", "does not lower", refuse, (np.ones(8, np.float32),))
    yield trial("sampler", "works", lambda x: x + x)
