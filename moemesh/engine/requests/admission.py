"""Turns what a caller asks for into checked requests. It runs on the caller's thread, so a slow one delays nobody."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moemesh.engine.requests.banned_tokens import Bans
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.options import CHAT_OPTION_NAMES, NO_SPECULATION, ChatOptions, Options, resolve_options
from moemesh.engine.requests.pooling import PoolingRequest
from moemesh.engine.requests.prompts import PromptEncoder
from moemesh.engine.requests.speculation import Drafter
from moemesh.errors import CheckpointError, InputError, brief
from moemesh.text.answer import Answer, choose_tools
from moemesh.text.chat.base import require_chat_format
from moemesh.text.grammars.constraint import Constraint
from moemesh.text.length import check_characters
from moemesh.text.streaming.stream import TextStream
from moemesh.text.tools import FORMATS
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import Tools, read_tools, strict_names

CONTINUATION_TOKENS = 256  # a reply ends by itself, but a plain continuation need not
_PROMPT_END = 16  # tokens; enough to show whether a prompt has opened the reasoning


@dataclass(frozen=True)
class Admission:
    prompts: PromptEncoder
    default_options: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    refusal: str | None  # of every generation, for what the checkpoint asks of it
    sampled_vocab_size: int  # the ids that both the model and its tokenizer have
    shares_prefixes: bool
    has_experts: bool
    is_recurrent: bool
    adapters: Callable[[], Collection[str]]

    def continuations(
        self, prompts: Sequence[Any], given: Mapping[str, Any], *, is_streamed: bool = False, may_think: bool = False
    ) -> list[GenerationRequest]:
        """`n` generations for each prompt. With `may_think`, the prompts are those of chats, already encoded."""
        if used := [name for name in CHAT_OPTION_NAMES if given.get(name)]:
            raise InputError(f"{used[0]} needs a list of messages, not a plain prompt")
        options = self._options(given, {"max_tokens": CONTINUATION_TOKENS})
        encoded = [self.prompts.encode(prompt) for prompt in prompts]
        return self._generations(encoded, options, _answer_of(options), {} if may_think else None, is_streamed)

    def replies(
        self, conversations: Sequence[Any], given: Mapping[str, Any], *, is_streamed: bool = False
    ) -> list[GenerationRequest]:
        """`n` generations for each conversation."""
        options = self._options(given, {})
        processor = self.prompts.need_processor("chat")
        chat_format = require_chat_format(processor.chat_format)
        chat = ChatOptions.from_keywords(given)
        if chat.tool_choice != "none":  # before their schemas are read
            check_characters(chat.tools, self.prompts.max_context)
        choice, tools = choose_tools(read_tools(chat.tools), chat.tool_choice)
        must_call = choice in ("required", "named")
        answer = replace(
            _answer_of(options),
            must_call=must_call,
            many_calls=chat.parallel_tool_calls and choice != "named",
            strict_tools=strict_names(chat.tools).intersection(tools),
        )
        if tools:
            processor.report_guessed_format()
        variables = chat_format.options_for(chat.reasoning_effort, must_call, answer.json_schema)
        variables |= chat.template_options or {}
        encoded = [self.prompts.encode_chat(c, chat.tools if tools else None, variables) for c in conversations]
        return self._generations(encoded, options, answer, tools, is_streamed)

    def pooling_requests(
        self, prompts: Sequence[Any], pooling: str | None = None, adapter: Any = None
    ) -> list[PoolingRequest]:
        options = self._options({"adapter": adapter, "stop": []}, {})
        encoded = [self.prompts.encode(prompt, new_tokens=0) for prompt in prompts]
        return [PoolingRequest(tokens, len(tokens), options, index, pooling) for index, tokens in enumerate(encoded)]

    def echoes(self, prompts: Sequence[object], options: Options) -> list[PoolingRequest]:
        """Makes `n` requests for each prompt, which carry `options` and leave no room for new tokens."""
        requests = []
        for request in self.pooling_requests(prompts, None, options.adapter):
            requests += [replace(request, options=options)] * options.n
        return requests

    def _options(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
        sampling = {name: value for name, value in given.items() if name not in CHAT_OPTION_NAMES}
        options = resolve_options(sampling, {**defaults, **self.default_options}, self.prompts.vocab_size)
        if options.stop or _answer_of(options).has_form:
            self.prompts.need_tokenizer("a stop string" if options.stop else "structured output")
        if options.return_experts and not self.has_experts:
            raise InputError("return_experts needs a model with experts")
        if options.speculate and self.is_recurrent:
            raise InputError(NO_SPECULATION)
        if options.adapter is not None and options.adapter not in (loaded := self.adapters()):
            raise InputError(f"the adapter {brief(options.adapter)} is not loaded; {brief(sorted(loaded))} are")
        return options

    def _generations(
        self, prompts: list[list[int]], options: Options, answer: Answer, tools: Tools | None, is_streamed: bool
    ) -> list[GenerationRequest]:
        """`tools` is None for a plain continuation, whose text is not parsed."""
        if self.refusal:
            raise CheckpointError(self.refusal)
        end_tokens = options.stop_token_ids | (frozenset() if options.ignore_eos else self.eos_token_ids)
        bans = Bans.of(options, end_tokens, self.sampled_vocab_size)
        context = self.prompts.max_context
        requests: list[GenerationRequest] = []
        constraints: dict[bool, Constraint | None] = {}  # a grammar depends on the prompt only through `thinks`
        for prompt in prompts:
            reply = None if tools is None else self._reply_format(prompt, tools, answer)
            if (thinks := bool(reply and reply.thinks)) not in constraints:
                constraints[thinks] = self._constraint(answer, reply, end_tokens)
            constraint = constraints[thinks]
            max_length = min(len(prompt) + (options.max_tokens or context), context)
            for _ in range(options.n):
                tokens = list(prompt)
                speculates = options.speculate and not constraint and not options.return_experts
                request = GenerationRequest(
                    tokens=tokens,
                    max_length=max_length,
                    options=options,
                    index=len(requests),
                    end_tokens=end_tokens,
                    text_stream=self._text_stream(options, reply),
                    is_streamed=is_streamed,
                    constraint=constraint.copy() if constraint else None,
                    bans=bans,
                    drafter=Drafter(tokens, options.speculate) if speculates else None,
                    shares_prefixes=self.shares_prefixes,
                )
                requests.append(request)
        return requests

    def _reply_format(self, prompt: list[int], tools: Tools, answer: Answer) -> ToolFormat:
        tokenizer = self.prompts.need_tokenizer("chat")
        kind = FORMATS[tokenizer.tool_format]
        end = tokenizer.decode(prompt[-_PROMPT_END:], skip_special_tokens=False)
        return kind(tools, thinks=kind.opens_reasoning(end), is_enforced=answer.needs_grammar)

    def _constraint(self, answer: Answer, reply: ToolFormat | None, end_tokens: frozenset[int]) -> Constraint | None:
        tokenizer = self.prompts.tokenizer_backend
        vocab_size = self.prompts.vocab_size
        if tokenizer is None or (grammar := answer.write_grammar(tokenizer, reply, end_tokens, vocab_size)) is None:
            return None
        return Constraint(tokenizer, grammar, self.sampled_vocab_size, end_tokens)

    def _text_stream(self, options: Options, reply: ToolFormat | None) -> TextStream | None:
        if (tokenizer := self.prompts.tokenizer_backend) is None:
            return None
        if reply is None:
            return TextStream(tokenizer, options.stop, continues_text=True)
        return TextStream(tokenizer, options.stop, reply.parse, reply.all_markers())


def _answer_of(options: Options) -> Answer:
    return Answer({"type": "object"} if options.json_mode else options.json_schema, options.regex, options.grammar)
