"""Folders with Kimi's tokenizer files, around the published vocabulary or a small one."""

import base64
import json

SMALL = [*(bytes([byte]) for byte in range(256)), b"th", b"ink", b"in", b"think", b'="', b'"u', b"  ", b"aa"]
# By their distance from the end of the vocabulary.
K3_TOKENS = {0: "[BOS]", 1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>"}
K2_TOKENS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 17: "<|im_middle|>"}


def write_tokenizer(folder, added=K3_TOKENS, vocabulary=None, special=range(3), **settings):
    lines = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(SMALL)]
    lines = vocabulary.read_text().splitlines() if vocabulary else lines
    (folder / "tiktoken.model").write_text("\n".join(lines) + "\n")
    declared = {len(lines) + offset: {"content": text, "special": offset in special} for offset, text in added.items()}
    settings |= {"added_tokens_decoder": declared, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
