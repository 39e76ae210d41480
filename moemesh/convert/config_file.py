"""Reads a model's config.json."""

from moemesh.convert.model_files import ModelFiles
from moemesh.model.config import Config


def read_config(files: ModelFiles) -> Config:
    return Config(files.read_json("config.json"), files.label("config.json"))
