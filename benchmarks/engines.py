"""Runs one engine for compare.py: `python engines.py ENGINE MODEL`, with a line of JSON for each request.

Each engine has a process of its own, so that no thread pool is shared and the peers can use another Python.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

Generate = Callable[[list[list[int]], int], list[list[int]]]  # greedy: prompts, new tokens -> those tokens
THREADS = len(os.sched_getaffinity(0))
SEQUENCES, CONTEXT = 16, 1024


def moemesh_engine(model: str, **settings: object) -> Generate:
    import moemesh

    engine = moemesh.load(model, devices=1, prefix_cache=False, **settings)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        completions = engine.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
        engine.stats()  # waits until the engine is idle
        return [completion.token_ids for completion in completions]

    return generate


def transformers_engine(model: str, experts: str, random_weights: bool = False) -> Generate:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    models, settings = transformers.AutoModelForCausalLM, {"dtype": torch.bfloat16, "experts_implementation": experts}
    if random_weights:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            network = models.from_config(transformers.AutoConfig.from_pretrained(model), **settings).eval()
    else:
        network = models.from_pretrained(model, **settings)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=network.device)
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        output = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return output[:, -new_tokens:].tolist()

    return generate


def random_moemesh_engine(model: str) -> Generate:
    return moemesh_engine(model, random_weights=True, cache_tokens=64 * CONTEXT)


def random_transformers_engine(model: str) -> Generate:
    return transformers_engine(model, "grouped_mm", random_weights=True)


def llama_cpp_engine(gguf: str, flash_attention: bool) -> Generate:
    """Through the C API, with all sequences in one batch, as llama.cpp's own batched benchmark runs them."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {gguf}")
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = SEQUENCES * CONTEXT, SEQUENCES
    settings.n_threads = settings.n_threads_batch = THREADS
    settings.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, settings)
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(settings.n_batch, 0, 1)

    def next_tokens(runs: list[list[int]], start: int) -> list[int]:
        batch.n_tokens, last_rows = 0, []
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                row, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[row], batch.pos[row], batch.logits[row] = (
                    token,
                    start + offset,
                    offset == len(run) - 1,
                )
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            last_rows.append(batch.n_tokens - 1)
        if llama.llama_decode(context, batch):
            raise SystemExit("llama_decode failed")
        logits = (llama.llama_get_logits_ith(context, row) for row in last_rows)
        return [int(np.ctypeslib.as_array(pointer, (vocab,)).argmax()) for pointer in logits]

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        steps = [next_tokens(prompts, 0)]
        while len(steps) < new_tokens:
            steps.append(next_tokens([[token] for token in steps[-1]], len(prompts[0]) + len(steps) - 1))
        return np.transpose(steps).tolist()

    return generate


ENGINES: dict[str, Callable[[str], Generate]] = {
    "moemesh": moemesh_engine,
    "moemesh/avx2": partial(moemesh_engine, kernels="native_avx2"),
    "moemesh/xla": partial(moemesh_engine, kernels="xla"),
    "moemesh/random": random_moemesh_engine,
    "transformers/random": random_transformers_engine,
    "llama.cpp/flash": partial(llama_cpp_engine, flash_attention=True),
    "llama.cpp/plain": partial(llama_cpp_engine, flash_attention=False),
    "transformers/eager": partial(transformers_engine, experts="eager"),
    "transformers/grouped": partial(transformers_engine, experts="grouped_mm"),
}


def main(name: str, model: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    generate = ENGINES[name](model)
    for line in sys.stdin:
        start = time.perf_counter()
        tokens = generate(**json.loads(line))
        print(json.dumps({"seconds": time.perf_counter() - start, "tokens": tokens}), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
