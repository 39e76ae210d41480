"""How much int8 weights and an FP8 cache change the perplexity: on prose that the model knows, other prose, and code.

`engine.logits` runs the serving step, so each token reads the earlier ones from the cache.
"""

import argparse
import inspect
import json.decoder

import numpy as np
from compare import TEXT

import moemesh

SETTINGS = {"int8": {"quantize": "int8"}, "int8_all": {"quantize": "int8_all"}, "fp8-cache": {"cache_dtype": "fp8"}}


def token_losses(texts: dict[str, str], length: int, **settings: str) -> dict[str, np.ndarray]:
    results = {}
    with moemesh.load(devices=1, **settings) as engine:
        for kind, text in texts.items():
            tokens = engine.tokenizer.encode(text)[:length]
            logits = engine.logits(tokens[:-1])
            logits -= logits.max(1, keepdims=True)
            results[kind] = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]]
    return results | {"all three": np.concatenate(list(results.values()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETTINGS, help="compare just this with the plain model")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text, at most")
    args = parser.parse_args()

    prose = {"a licence": TEXT, "our own docs": TEXT.parent / "docs/architecture.md"}
    texts = {kind: " ".join(file.read_text().split()) for kind, file in prose.items()}
    texts["code"] = inspect.getsource(json.decoder)
    plain = token_losses(texts, args.tokens)
    for name in [args.only] if args.only else SETTINGS:
        for kind, losses in token_losses(texts, args.tokens, **SETTINGS[name]).items():
            changes = losses - plain[kind]
            standard_error = changes.std() / np.sqrt(len(changes))
            print(
                f"{kind}: {np.exp(plain[kind].mean()):.3f} plain, {np.exp(losses.mean()):.3f} with {name}, "
                f"{np.expm1(changes.mean()):+.2%} (standard error {standard_error:.2%}); the target is within 1%",
                flush=True,
            )


if __name__ == "__main__":
    main()
