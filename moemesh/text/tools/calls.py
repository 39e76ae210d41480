"""The calls in a conversation's earlier turns, and their arguments in the forms that prompts need."""

import json
from dataclasses import dataclass

from moemesh.type_aliases import JsonObject


@dataclass(frozen=True)
class Call:
    """A call that goes into a prompt. One that comes out of a reply is a `ToolCall`."""

    number: int  # among all the calls of the conversation
    index_in_turn: int
    id: str | None
    name: str
    arguments: JsonObject | str  # text only if it is not a JSON object

    @property
    def keyed_arguments(self) -> JsonObject:
        """The arguments as a dict. What is not a JSON object becomes the value of one argument."""
        if isinstance(self.arguments, dict):
            return self.arguments
        return {"arguments": self.arguments}

    @property
    def arguments_text(self) -> str:
        return unquoted_json(self.arguments)

    def to_json(self, arguments_key: str = "arguments") -> str:
        """The call as one object, with its name and its arguments."""
        return json.dumps({"name": self.name, arguments_key: self.arguments}, ensure_ascii=False)


def unquoted_json(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
