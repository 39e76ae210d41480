"""Reads a model's config.json."""

from moemesh.convert.hub import ModelFiles
from moemesh.model.config import Config


def read_config(files: ModelFiles) -> Config:
    return Config(files.read_json("config.json"), files.label("config.json"))
