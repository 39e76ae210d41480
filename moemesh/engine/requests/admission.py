"""Turns what a caller asks for into checked requests. It runs on the caller's thread, so a slow one delays nobody."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial

from moemesh import checks
from moemesh.engine.requests.banned_tokens import Bans
from moemesh.engine.requests.chat_options import ChatOptions
from moemesh.engine.requests.chats import ChatPlan, EncodedPrompt
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.options import CHAT_OPTION_NAMES, Options, resolve_options
from moemesh.engine.requests.pairs import encode_pair
from moemesh.engine.requests.plain_tokens import PlainTokens
from moemesh.engine.requests.pooling import Pooling, PoolingRequest
from moemesh.engine.requests.prompt_options import CallOptions, naming_prompt
from moemesh.engine.requests.prompts import PromptEncoder
from moemesh.engine.requests.scoring import ScoringRequest
from moemesh.engine.requests.speculation import CopyOdds, Drafter
from moemesh.errors import CheckpointError, InputError, brief
from moemesh.text.answer import Answer
from moemesh.text.grammars.constraint import Constraint
from moemesh.text.streaming.stream import TextStream
from moemesh.text.structural_tags import tags_to_lark
from moemesh.text.tools.base import ToolFormat
from moemesh.text.tools.declarations import Tools

CONTINUATION_TOKENS = 256  # the default `max_tokens` of a plain prompt, which unlike a chat's reply may never end
KEPT_TABLES = 8  # of plain tokens: one for each of the latest sets of stop strings and end tokens

type _Compile = Callable[[str, frozenset[int]], Constraint]  # takes a grammar and the end tokens


@dataclass(frozen=True)
class Admission:
    """What must be known of a model to check its requests. Each method returns them complete, and submits nothing."""

    prompts: PromptEncoder
    default_options: Mapping[str, object]
    eos_token_ids: frozenset[int]
    refusal: str | None  # why nothing can be generated, if the checkpoint asks for a kind of decoding that we lack
    sampled_vocab_size: int  # the ids that both the model and its tokenizer have
    shares_prefixes: bool
    has_experts: bool
    guesses_ngrams: bool  # or else the engine has a drafter on its devices
    adapters: Callable[[], Collection[str]]  # gives the names of those that are loaded now
    _copy_odds: CopyOdds = field(default_factory=CopyOdds)
    _plain_tokens: Callable[..., PlainTokens] = field(default_factory=lambda: lru_cache(KEPT_TABLES)(PlainTokens))

    def continuations(
        self,
        prompts: Sequence[object],
        given: CallOptions,
        *,
        is_streamed: bool = False,
        may_think: bool = False,
    ) -> list[GenerationRequest]:
        """Makes `n` requests for each prompt. With `may_think`, the prompts are those of chats, already encoded."""
        return self._admit(partial(self._continuations, is_streamed=is_streamed, may_think=may_think), prompts, given)

    def replies(
        self, conversations: Sequence[object], given: CallOptions, *, is_streamed: bool = False
    ) -> list[GenerationRequest]:
        """Makes `n` requests for each conversation."""
        return self._admit(partial(self._replies, is_streamed=is_streamed), conversations, given)

    def pooling_requests(
        self, prompts: Sequence[object], pooling: Pooling | None = None, adapter: object = None
    ) -> list[PoolingRequest]:
        """Makes a request for the hidden states of each prompt, which may fill the whole context."""
        options = self._check_options({"adapter": adapter, "stop": []}, {})
        requests = []
        for index, prompt in enumerate(prompts):
            tokens = self.prompts.encode(prompt, new_tokens=0)
            request = PoolingRequest(tokens, max_length=len(tokens), options=options, index=index, pooling=pooling)
            requests.append(request)
        return requests

    def scoring_requests(
        self, pairs: Sequence[tuple[object, object]], adapter: object, temperature: object
    ) -> list[ScoringRequest]:
        """Makes a request to score each pair's completion after its prompt. The two may fill the whole context."""
        temperature = checks.number("temperature", temperature, 1e-6, 1e6)
        options = self._check_options({"adapter": adapter, "temperature": temperature, "stop": []}, {})
        encoded = [encode_pair(self.prompts, prompt, completion) for prompt, completion in pairs]
        return [
            ScoringRequest.of_pair(pair, options, index, self.sampled_vocab_size) for index, pair in enumerate(encoded)
        ]

    def prompt_scoring_requests(
        self, prompts: Sequence[object], adapter: object, alternatives: int
    ) -> list[ScoringRequest]:
        """Makes a request for the `prompt_logprobs` of each prompt, which may fill the whole context."""
        options = self._check_options({"adapter": adapter, "prompt_logprobs": alternatives, "stop": []}, {})
        encoded = [self.prompts.encode(prompt, new_tokens=0) for prompt in prompts]
        return [ScoringRequest.of_prompt(tokens, options, index) for index, tokens in enumerate(encoded)]

    def echoes(self, prompts: Sequence[object], options: Options) -> list[PoolingRequest]:
        """Makes `n` requests for each prompt, which carry `options` but need no room for new tokens."""
        encoded = [self.prompts.encode_plain(prompt, options, new_tokens=0) for prompt in prompts]
        requests = []
        for request in self.pooling_requests(encoded, None, options.adapter):
            with_options = replace(request, options=options)
            requests += [with_options] * options.n
        return requests

    def _admit(
        self,
        make_requests: Callable[[Sequence[object], Mapping[str, object], _Compile], list[GenerationRequest]],
        inputs: Sequence[object],
        given: CallOptions,
    ) -> list[GenerationRequest]:
        """Makes the requests of all the inputs at once, or one input at a time if each has its own options."""
        compile_grammar = cache(self._compile_grammar)  # prompts that differ in other options often share a schema
        if isinstance(given, Mapping):
            return make_requests(inputs, given, compile_grammar)

        requests: list[GenerationRequest] = []
        for index, (one_input, own) in enumerate(zip(inputs, given, strict=True)):
            with naming_prompt(index):
                requests += make_requests([one_input], own, compile_grammar)
        for index, request in enumerate(requests):
            request.index = index
        return requests

    def _continuations(
        self,
        prompts: Sequence[object],
        given: Mapping[str, object],
        compile_grammar: _Compile,
        *,
        is_streamed: bool,
        may_think: bool,
    ) -> list[GenerationRequest]:
        for name in CHAT_OPTION_NAMES:
            if given.get(name) and (name, given[name]) != ("truncation", "disabled"):
                raise InputError(f"{name} needs a list of messages, not a plain prompt")
        options = self._check_options(given, {"max_tokens": CONTINUATION_TOKENS})
        encoded = [
            EncodedPrompt(self.prompts.encode_plain(prompt, options), self.prompts.loses_tokens(prompt, options))
            for prompt in prompts
        ]
        tools: Tools | None = {} if may_think else None
        return self._generation_requests(encoded, options, _answer_of(options), tools, is_streamed, compile_grammar)

    def _replies(
        self,
        conversations: Sequence[object],
        given: Mapping[str, object],
        compile_grammar: _Compile,
        *,
        is_streamed: bool,
    ) -> list[GenerationRequest]:
        options = self._check_options(given, {})
        plan = ChatPlan.of(self.prompts, ChatOptions.from_keywords(given), options, _answer_of(options))
        encoded = [plan.encode(messages) for messages in conversations]
        tools = plan.callable_tools
        return self._generation_requests(encoded, options, plan.answer, tools, is_streamed, compile_grammar)

    def _check_options(self, given: Mapping[str, object], defaults: Mapping[str, object]) -> Options:
        """Resolves the options, and refuses those that this model cannot honour."""
        sampling = {name: value for name, value in given.items() if name not in CHAT_OPTION_NAMES}
        options = resolve_options(sampling, {**defaults, **self.default_options}, self.prompts.vocab_size)

        if options.structured_outputs:
            processor = self.prompts.need_processor("structured output")
            tags = options.structured_outputs["structural_tag"]
            grammar = tags_to_lark(tags, processor.backend, processor.tokenizer.tool_format)
            options = replace(options, grammar=grammar, structured_outputs=None)
        if options.stop:
            self.prompts.need_tokenizer("a stop string")
        if _answer_of(options).has_form:
            self.prompts.need_tokenizer("structured output")
        if options.return_experts and not self.has_experts:
            raise InputError("return_experts needs a model with experts")
        if options.adapter is not None:
            loaded = self.adapters()
            if options.adapter not in loaded:
                raise InputError(f"the adapter {brief(options.adapter)} is not loaded; {brief(sorted(loaded))} are")
        return options

    def _generation_requests(
        self,
        prompts: list[EncodedPrompt],
        options: Options,
        answer: Answer,
        tools: Tools | None,
        is_streamed: bool,
        compile_grammar: _Compile,
    ) -> list[GenerationRequest]:
        """Makes `n` requests for each prompt. `tools` is None for a plain continuation, whose text is not parsed."""
        if self.refusal:
            raise CheckpointError(self.refusal)
        end_tokens = options.stop_token_ids
        if not options.ignore_eos:
            end_tokens |= self.eos_token_ids
        bans = Bans.of(options, end_tokens, self.sampled_vocab_size)
        plain_tokens = self._plain_tokens(self.prompts.tokenizer_backend, options.stop, end_tokens)
        guesses_ngrams = self.guesses_ngrams and options.speculate > 0

        requests: list[GenerationRequest] = []
        constraints: dict[Hashable, Constraint | None] = {}  # by where the reply starts
        for prompt, is_truncated, prefill in prompts:
            reply_format = None if tools is None else self._reply_format(prompt, prefill, tools, answer)
            start = None if reply_format is None else reply_format.reply_start
            if start not in constraints:
                constraints[start] = self._constraint(answer, reply_format, end_tokens, compile_grammar)
            constraint = constraints[start]

            for _ in range(options.n):
                tokens = list(prompt)  # each request appends to a list of its own, which its drafter watches
                request = GenerationRequest(
                    tokens=tokens,
                    max_length=self._max_length(prompt, options),
                    options=options,
                    index=len(requests),
                    end_tokens=end_tokens,
                    text_stream=self._text_stream(options, reply_format),
                    plain_tokens=plain_tokens,
                    is_streamed=is_streamed,
                    is_prompt_truncated=is_truncated,
                    constraint=None if constraint is None else constraint.copy(),
                    bans=bans,
                    drafter=Drafter(tokens, options.speculate, self._copy_odds) if guesses_ngrams else None,
                    shares_prefixes=self.shares_prefixes,
                )
                requests.append(request)
        return requests

    def _max_length(self, prompt: list[int], options: Options) -> int:
        if not options.max_tokens:
            return self.prompts.max_context
        return min(len(prompt) + options.max_tokens, self.prompts.max_context)

    def _reply_format(self, prompt: list[int], prefill: str, tools: Tools, answer: Answer) -> ToolFormat:
        """How the reply to this prompt sets its reasoning and its calls apart from its text."""
        processor = self.prompts.need_processor("chat")
        return processor.tool_format.after_prompt(
            prompt, processor.backend, tools, is_enforced=answer.needs_grammar, prefill=prefill
        )

    def _constraint(
        self, answer: Answer, reply_format: ToolFormat | None, end_tokens: frozenset[int], compile_grammar: _Compile
    ) -> Constraint | None:
        """Compiles the grammar that enforces the answer's form, if it has one."""
        tokenizer = self.prompts.tokenizer_backend
        if tokenizer is None:
            return None
        grammar = answer.write_grammar(tokenizer, reply_format, end_tokens, self.prompts.vocab_size)
        if grammar is None:
            return None
        return compile_grammar(grammar, end_tokens)

    def _compile_grammar(self, grammar: str, end_tokens: frozenset[int]) -> Constraint:
        tokenizer = self.prompts.need_processor("structured output").backend
        return Constraint(tokenizer, grammar, self.sampled_vocab_size, end_tokens)

    def _text_stream(self, options: Options, reply_format: ToolFormat | None) -> TextStream | None:
        tokenizer = self.prompts.tokenizer_backend
        if tokenizer is None:
            return None
        return TextStream(
            tokenizer,
            options.stop,
            parser=None if reply_format is None else reply_format.parse,
            markers=() if reply_format is None else reply_format.all_markers(),
            continues_text=reply_format is None or reply_format.continues,
            keeps_stop=options.include_stop_str_in_output,
            skips_special=options.skip_special_tokens,
        )


def _answer_of(options: Options) -> Answer:
    """The form that the options ask of the text."""
    json_schema = {"type": "object"} if options.json_mode else options.json_schema
    return Answer(json_schema, options.regex, options.grammar)
