"""Text in and out. Nothing here imports JAX.

`loading.py` reads a checkpoint's files into a `TextProcessor` (`processor.py`), of which users see the `Tokenizer`
(`tokenizer.py`). A request then passes through these parts:

1. `values.py` and `length.py` refuse what is not text or JSON, or cannot fit.
2. `chat/` writes a conversation as a prompt, and `tokenizers/` encodes it.
3. `answer.py` says what form the reply must have, and `grammars/` enforces that token by token. A gateway may give the
   form as `structural_tags.py` reads it.
4. `streaming/` decodes the reply's tokens into the pieces of `reply.py`, with a parser from `tools/`.

A new model family with a `tokenizer.json` and a Jinja template needs at most a tool format; see `tools/`.
"""
