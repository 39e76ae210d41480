"""The tiny models' draft heads. Each one's `expected.npz` has logits for the model's states, and then `DEEPER` more."""

import numpy as np

from tests.support import FIXTURES, copy_model, read_tensors, write_tensors

HEADS = FIXTURES / "heads"
PLAIN_HEAD = FIXTURES / "formats" / "draft-head-v1"  # a folder of its own, for granitemoe
DEEPER = 2  # the last rows, for each of which the head read its own state of the row before


def with_head(model, folder):
    """Copies a tiny model, and adds its head's tensors as a published checkpoint has them."""
    copy_model(folder, model)
    own = {name: x for name, x in read_tensors(folder).items() if "mtp" not in name}  # some have a stub of a head
    write_tensors(folder, own | read_tensors(HEADS / model))
    return folder


def expected_of_head(model):
    """Row t of `logits` follows from the state at t and `token_ids[t + 1]`."""
    return np.load((PLAIN_HEAD if model == "granitemoe" else HEADS / model) / "expected.npz")
