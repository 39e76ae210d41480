"""Finds a checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from moemesh import checks
from moemesh.errors import CheckpointError
from moemesh.files import read_json_object, read_text
from moemesh.text.chat_template import ChatTemplate
from moemesh.text.hf_tokenizer import HuggingFaceTokenizer
from moemesh.text.kimi_k3_chat import CLOSE, END, OPEN, SEPARATOR, KimiK3Chat
from moemesh.text.kimi_tokenizer import KimiTokenizer
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tools import FORMATS, detect_format
from moemesh.text.tools.detection import find_doubt

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def load_tokenizer(folder: Path, tool_format: str | None = None) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer."""
    has_tiktoken = (folder / "tiktoken.model").exists()
    if not has_tiktoken and not (folder / "tokenizer.json").exists():
        return None
    settings = read_json_object(folder / "special_tokens_map.json", optional=True)
    settings |= read_json_object(folder / "tokenizer_config.json", optional=True)
    named_tokens = _named_tokens(settings)
    tokenizer: Tokenizer
    if has_tiktoken:
        tokenizer = KimiTokenizer(folder / "tiktoken.model", settings, named_tokens)
    else:
        tokenizer = HuggingFaceTokenizer(folder / "tokenizer.json", named_tokens)
    sources = _template_sources(folder, settings)
    if not tool_format:
        template = "".join(sources.values())
        tool_format = detect_format(template, tokenizer._added_tokens)
        tokenizer._format_doubt = find_doubt(template, tokenizer._added_tokens)
    tokenizer.tool_format = checks.choice("tool_format", tool_format, FORMATS)
    if tokenizer._added_tokens.keys() >= {OPEN, CLOSE, SEPARATOR, END}:
        tokenizer._chat_format = KimiK3Chat()
    elif "default" in sources:
        tokenizer._chat_format = ChatTemplate(sources, named_tokens)
    return tokenizer


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which are written as strings or as objects."""
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template_sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    if (folder / TEMPLATE_FILES["default"]).exists():
        return {name: read_text(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
    inline = settings.get("chat_template") or []
    try:
        return {"default": inline} if isinstance(inline, str) else {t["name"]: str(t["template"]) for t in inline}
    except (KeyError, TypeError):
        raise CheckpointError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be a string, or a list of named templates"
        ) from None
