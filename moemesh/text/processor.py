"""All that an engine holds for working with one model's text."""

import logging
from dataclasses import dataclass

from moemesh.text.chat.base import ChatFormat
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.tokenizers.base import TokenizerBackend

logger = logging.getLogger(__name__)


@dataclass
class TextProcessor:
    """The public `Tokenizer`, beside the internal parts that it is made of."""

    tokenizer: Tokenizer
    backend: TokenizerBackend
    chat_format: ChatFormat | None  # None for a model without a chat template
    format_doubt: str | None  # why the tool format is only a guess, until that has been reported

    def report_guessed_format(self) -> None:
        """Warns if the tool format is only a guess. Later calls do nothing."""
        doubt = self.format_doubt
        self.format_doubt = None
        if doubt:
            tool_format = self.tokenizer.tool_format
            logger.warning("Guessing tool_format=%r (--tool-format sets it), because %s.", tool_format, doubt)
