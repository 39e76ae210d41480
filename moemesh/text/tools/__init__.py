"""The ways in which models write calls to tools. Each format reads them, and gives a grammar that enforces them."""

from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.headed_calls import DeepSeek, DeepSeekV3, KimiK2
from moemesh.text.tools.json_calls import Granite, Llama, Mistral, Qwen
from moemesh.text.tools.kimi_k3_calls import KimiK3
from moemesh.text.tools.python_calls import Pythonic
from moemesh.text.tools.xml_calls import Glm, QwenCoder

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
