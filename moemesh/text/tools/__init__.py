"""The ways in which models write calls to tools. Each format reads them, and gives a grammar that enforces them."""

from collections.abc import Collection

from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.json_calls import DeepSeek, DeepSeekV3, Granite, KimiK2, Llama, Mistral, Qwen
from moemesh.text.tools.keyed_calls import Glm, KimiK3, QwenCoder
from moemesh.text.tools.python_calls import Pythonic

FORMATS: dict[str, type[ToolFormat]] = {
    "deepseek": DeepSeek,
    "deepseek_v3": DeepSeekV3,
    "glm": Glm,
    "granite": Granite,
    "kimi_k2": KimiK2,
    "kimi_k3": KimiK3,
    "llama": Llama,
    "mistral": Mistral,
    "pythonic": Pythonic,
    "qwen": Qwen,
    "qwen_coder": QwenCoder,
}
# What gives each format away, in a chat template or else among the added tokens. The first that fits is taken.
_SIGNS = {
    "kimi_k3": ["<|open|>", "<|sep|>"],
    "kimi_k2": ["<|tool_call_argument_begin|>"],
    "deepseek_v3": ["<｜tool▁sep｜>", "```json"],
    "deepseek": ["<｜tool▁sep｜>"],
    "glm": ["<arg_key>"],
    "qwen_coder": ["<parameter="],
    "granite": ["<|tool_call|>"],
    "mistral": ["[TOOL_CALLS]"],
    "qwen": ["<tool_call>"],
    "pythonic": ["[func_name1("],
    "llama": ["<|start_header_id|>"],
}


def detect_format(template: str, added_tokens: Collection[str]) -> str:
    places = template, " ".join(added_tokens)
    return next((name for text in places for name, signs in _SIGNS.items() if all(s in text for s in signs)), "qwen")
