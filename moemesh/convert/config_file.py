"""Reads a model's config.json."""

from moemesh.convert.model_files import CONFIG_FILE, ModelFiles
from moemesh.model.config import Config


def read_config(files: ModelFiles, *, optional: bool = False) -> Config:
    """An optional config that is missing has no fields."""
    fields = files.read_json(CONFIG_FILE, optional=optional)
    return Config(fields, files.label(CONFIG_FILE))
