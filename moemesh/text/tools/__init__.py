"""The ways in which models write calls to tools. Each format reads them, and gives a grammar that enforces them."""

from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.formats.kimi_k2 import DeepSeek, DeepSeekV3, KimiK2
from moemesh.text.tools.formats.kimi_k3 import KimiK3
from moemesh.text.tools.formats.pythonic import Pythonic
from moemesh.text.tools.formats.qwen import Granite, Llama, Mistral, Qwen
from moemesh.text.tools.formats.qwen_coder import Glm, QwenCoder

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
