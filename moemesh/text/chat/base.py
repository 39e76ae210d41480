"""What every chat format provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from moemesh.errors import InputError
from moemesh.text.grammars.schemas import Schema
from moemesh.type_aliases import Json, JsonObject

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning, as OpenAI names them


@dataclass(frozen=True)
class ChatRequest:
    """A conversation to make a prompt of. Its messages, tools and options are as the user gave them, unchecked."""

    messages: Json
    tools: Json
    options: JsonObject  # the template's variables
    tool_format: str
    token_limit: int | None


class ChatFormat(ABC):
    """How one model's prompts are written."""

    @abstractmethod
    def encode(self, request: ChatRequest) -> list[int]:
        """The prompt for the assistant's next turn. The user's text never becomes a control token."""

    def options_for(self, effort: str | None, must_call: bool, schema: Schema | None) -> JsonObject:
        """The template options that tell the model how hard to think, and what form its answer must have."""
        if not effort:
            return {}
        thinks = effort != "none"
        return {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort}


def require_chat_format(chat_format: ChatFormat | None) -> ChatFormat:
    if chat_format is None:
        raise InputError("this model has no chat template; give it a plain prompt (--raw) instead")
    return chat_format
