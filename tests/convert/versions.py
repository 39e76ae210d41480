"""Checkpoints that differ only in their values, as those of two steps of training do."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import copy_model


def scaled_model(folder, factor, model="llama"):
    """Its files have the names, sizes and headers of the fixture's."""
    for path in copy_model(folder, model).glob("*.safetensors"):
        tensors = {name: (tensor * factor).astype(tensor.dtype) for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    return folder


def final_norm(engine):
    return np.asarray(engine.model.norm.weight[...])[0]
