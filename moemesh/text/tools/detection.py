"""Tells how a model writes tool calls from its chat template, and says so when it cannot."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from moemesh.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_FORMAT = "qwen"
# The first format that has all its signs in the template is taken.
_SIGNS = {
    "kimi_k3": ["<|open|>", "<|sep|>"],
    "kimi_k2": ["<|tool_call_argument_begin|>"],
    "deepseek_v3": ["<｜tool▁sep｜>", "```json"],
    "deepseek": ["<｜tool▁sep｜>"],
    "glm": ["<tool_call>", "<arg_key>"],
    "qwen_coder": ["<tool_call>", "<parameter="],
    "granite": ["<|tool_call|>"],
    "mistral": ["[TOOL_CALLS]"],
    "qwen": ["<tool_call>"],
    "pythonic": ["[func_name1("],
    "llama": ["<|start_header_id|>"],
}
# Models with other formats have these two formats' signs too, so it takes one more to be sure.
_PROOFS = {"qwen": "arguments", "llama": '"parameters"'}
# The signs of formats that moemesh does not read. Their models' templates and vocabularies often have a sign above.
_OTHER_SIGNS = {
    "<|channel|>": "Harmony",
    "｜DSML｜": "DeepSeek's DSML",
    "<minimax:tool_call>": "MiniMax's XML",
    "<invoke name=": "XML with <invoke> elements",
    "<|tool_call>": "Gemma's format",
    "<start_function_call>": "Gemma's format",
    "<|role_sep|>": "GigaChat's format",
    "<seed:tool_call>": "Seed's XML",
    "<longcat_tool_call>": "LongCat's format",
    "<tool_sep>": "Hunyuan's format",
    "<|START_ACTION|>": "Command's format",
    "<|tool_call_start|>": "a list after <|tool_call_start|>",
    "<tool_calls>": "a list in <tool_calls>",
    "<function_calls>": "a list in <function_calls>",
    "<TOOLCALL>": "a list in <TOOLCALL>",
}


def detect_format(template: str, added_tokens: Collection[str]) -> str:
    """The likeliest format. `find_doubt` says whether it is only a guess."""
    if _other_format(template):
        return DEFAULT_FORMAT
    return _match_signs(template) or _match_signs(" ".join(added_tokens)) or DEFAULT_FORMAT


@dataclass
class FormatDoubt:
    """Why a model's tool format is a guess. It matters only once a request has tools."""

    guess: str
    other_format: str | None  # the one that the template shows, if moemesh does not read it
    _has_warned: bool = False

    def report(self, *, is_enforced: bool) -> None:
        """Warns once. Refuses calls that are sure to be misread, which those that a grammar enforces are not."""
        if self.other_format is None:
            cause = "the chat template does not show how this model writes tool calls"
        else:
            cause = f"this model writes tool calls in {self.other_format}, which no tool_format reads"
        if self.other_format is not None and not is_enforced:
            raise InputError(
                f"{cause}; force a call with tool_choice, or load the model with tool_format (--tool-format) "
                "to read its replies in another format all the same"
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Guessing tool_format=%r (--tool-format sets it), because %s.", self.guess, cause)


def find_doubt(template: str, added_tokens: Collection[str]) -> FormatDoubt | None:
    """None if the template shows its format. A vocabulary proves none, since models inherit tokens they never use."""
    name = detect_format(template, added_tokens)
    other_format = _other_format(template)
    is_shown = name == _match_signs(template) and _PROOFS.get(name, "") in template
    if other_format is None and (is_shown or name == "kimi_k3"):  # Kimi-K3 has no template
        return None
    return FormatDoubt(name, other_format)


def _match_signs(text: str) -> str | None:
    return next((name for name, signs in _SIGNS.items() if all(sign in text for sign in signs)), None)


def _other_format(template: str) -> str | None:
    return next((name for sign, name in _OTHER_SIGNS.items() if sign in template), None)
