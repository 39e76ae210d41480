"""Converts between text and token ids.

`base.py` has `TokenizerBackend`, which the rest of moemesh works with. `huggingface.py` and `kimi.py` implement it,
each for one kind of vocabulary file, and `declared_tokens.py` reads the tokens that the files beside a vocabulary add.
`markers.py` keeps a user's text from becoming a control token.
"""
