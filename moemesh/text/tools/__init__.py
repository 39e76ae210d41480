"""The ways in which models write calls to tools. Each format reads them, and gives a grammar that enforces them."""

from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.detection import detect_format
from moemesh.text.tools.json_calls import DeepSeek, DeepSeekV3, Granite, KimiK2, Llama, Mistral, Qwen
from moemesh.text.tools.keyed_calls import Glm, KimiK3, QwenCoder
from moemesh.text.tools.python_calls import Pythonic

__all__ = ["FORMATS", "detect_format"]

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
