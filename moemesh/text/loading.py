"""Finds a checkpoint's tokenizer and chat template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moemesh import checks
from moemesh.errors import CheckpointError
from moemesh.files import read_json_object, read_text
from moemesh.text.chat.chat_template import ChatTemplate
from moemesh.text.chat.kimi_k3 import CLOSE, END, OPEN, SEPARATOR, KimiK3Chat
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tokenizers.declared_tokens import read_declared_tokens
from moemesh.text.tokenizers.huggingface import HuggingFaceTokenizer
from moemesh.text.tokenizers.kimi import KimiTokenizer
from moemesh.text.tools import FORMATS
from moemesh.text.tools.detection import detect_format, find_doubt

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def load_tokenizer(folder: Path, tool_format: str | None = None) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer."""
    has_tiktoken = (folder / "tiktoken.model").exists()
    if not has_tiktoken and not (folder / "tokenizer.json").exists():
        return None
    config = read_json_object(folder / "tokenizer_config.json", optional=True)
    declared = read_declared_tokens(folder, config)
    tokenizer: Tokenizer
    if has_tiktoken:
        tokenizer = KimiTokenizer(folder / "tiktoken.model", config, declared.named)
    else:
        tokenizer = HuggingFaceTokenizer(folder / "tokenizer.json", declared)
    sources = _template_sources(folder, config)
    if not tool_format:
        template = "".join(sources.values())
        tool_format = detect_format(template, tokenizer._added_tokens)
        tokenizer._format_doubt = find_doubt(template, tool_format)
    tokenizer.tool_format = checks.choice("tool_format", tool_format, FORMATS)
    if tokenizer._added_tokens.keys() >= {OPEN, CLOSE, SEPARATOR, END}:
        tokenizer._chat_format = KimiK3Chat()
    elif "default" in sources:
        tokenizer._chat_format = ChatTemplate(sources, declared.named)
    return tokenizer


def _template_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """From the first of three places that has a template. The last is where multimodal models once kept it."""
    if (folder / TEMPLATE_FILES["default"]).exists():
        return {name: read_text(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
    if config.get("chat_template"):
        return _inline_sources(config["chat_template"], folder / "tokenizer_config.json")
    path = folder / "chat_template.json"
    return _inline_sources(read_json_object(path).get("chat_template"), path) if path.exists() else {}


def _inline_sources(inline: Any, origin: Path) -> dict[str, str]:
    if isinstance(inline, str):
        return {"default": inline}
    try:
        sources = inline if isinstance(inline, dict) else {entry["name"]: entry["template"] for entry in inline}
        if not all(isinstance(source, str) for source in sources.values()):
            raise TypeError
    except (KeyError, TypeError):
        raise CheckpointError(f"{origin}: chat_template must be a string, or a list of named templates") from None
    return sources
