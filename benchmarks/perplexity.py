"""How much `quantize="int8"` changes the perplexity, on prose that the model knows, prose that it cannot, and code."""

import inspect
import json.decoder

import numpy as np
from compare import TEXT

import moemesh

TOKENS = 1024
prose = {"a licence": TEXT, "our own docs": TEXT.parent / "docs/architecture.md"}
texts = {kind: " ".join(file.read_text().split()) for kind, file in prose.items()}
texts["code"] = inspect.getsource(json.decoder)
perplexities = {}
for quantize in (None, "int8"):
    with moemesh.load(devices=1, quantize=quantize) as engine:
        for kind, text in texts.items():
            tokens = engine.tokenizer.encode(text)[:TOKENS]
            logits = engine.logits(tokens[:-1])
            logits -= logits.max(1, keepdims=True)
            losses = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]]
            perplexities[kind, quantize] = np.exp(losses.mean())
for kind in texts:
    plain = perplexities[kind, None]
    quantized = perplexities[kind, "int8"]
    print(f"{kind}: {plain:.3f} plain, {quantized:.3f} in int8, {quantized / plain - 1:+.2%}; the target is within 1%")
