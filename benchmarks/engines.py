"""Runs one engine for compare.py: `python engines.py ENGINE MODEL`, with a line of JSON for each request.

Each engine has a process of its own, so that no thread pool is shared and the peers can use another Python.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

Generate = Callable[[list[list[int]], int], list[list[int]]]  # greedy: prompts, new tokens -> those tokens
THREADS = len(os.sched_getaffinity(0))
SEQUENCES = int(os.environ.get("SEQUENCES", 16))
CONTEXT = int(os.environ.get("CONTEXT", 1024))
KEEPS_PROMPT = bool(os.environ.get("KEEPS_PROMPT"))  # every request has one prompt, which need not run again
KERNELS = os.environ.get("KERNELS", "auto")


_marks: list[float] = []
_moemesh_engines: list = []


def mark_first_token() -> None:
    """Each engine calls this once the prefill is over. Only the first call for a request counts."""
    _marks.append(time.perf_counter())


def moemesh_engine(model: str, **settings: object) -> Generate:
    import moemesh

    engine = moemesh.load(model, **{"devices": 1, "prefix_cache": KEEPS_PROMPT, "kernels": KERNELS, **settings})
    from moemesh.engine.engine import core_of  # only now, so that the start imports what a user's would

    _moemesh_engines.append(engine)
    core = core_of(engine)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        group = core.admit_prompts(prompts, {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True})
        requests = group.requests
        requests[-1].is_streamed = True
        for delta in core.run(group):
            if delta.index == len(prompts) - 1:
                mark_first_token()
        return [request.tokens[-new_tokens:] for request in requests]

    return generate


def transformers_engine(model: str, experts: str, random_weights: bool = False) -> Generate:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    models = transformers.AutoModelForCausalLM
    settings = {"dtype": torch.bfloat16, "experts_implementation": experts}
    if random_weights:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            network = models.from_config(transformers.AutoConfig.from_pretrained(model), **settings).eval()
    else:
        network = models.from_pretrained(model, **settings)

    def mark(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not _marks:
            scores[0, 0].item()  # waits for the device
            mark_first_token()
        return scores

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=network.device)
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        output = network.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, logits_processor=[mark], **lengths
        )
        return output[:, -new_tokens:].tolist()

    return generate


def random_moemesh_engine(model: str) -> Generate:
    return moemesh_engine(
        model, random_weights=True, cache_tokens=SEQUENCES * CONTEXT, max_batch_tokens=SEQUENCES * CONTEXT
    )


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
    settings.n_ctx = SEQUENCES * CONTEXT
    settings.n_seq_max = SEQUENCES
    settings.n_batch = max(settings.n_batch, CONTEXT)
    settings.n_threads = settings.n_threads_batch = THREADS
    settings.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, settings)
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(settings.n_batch, 0, 1)

    def next_tokens(runs: list[list[int]], start: int) -> list[int]:
        batch.n_tokens = 0
        last_rows = []
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                row = batch.n_tokens
                batch.n_tokens += 1
                batch.token[row] = token
                batch.pos[row] = start + offset
                batch.logits[row] = offset == len(run) - 1
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
            last_rows.append(batch.n_tokens - 1)
        if llama.llama_decode(context, batch):
            raise SystemExit("llama_decode failed")
        logits = (llama.llama_get_logits_ith(context, row) for row in last_rows)
        return [int(np.ctypeslib.as_array(pointer, (vocab,)).argmax()) for pointer in logits]

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        memory = llama.llama_get_memory(context)
        kept = len(prompts[0]) - 1 if KEEPS_PROMPT and llama.llama_memory_seq_pos_max(memory, 0) > 0 else 0
        if kept:
            llama.llama_memory_seq_rm(memory, -1, kept, -1)
        else:
            llama.llama_memory_clear(memory, False)
        steps = [next_tokens([prompt[kept:] for prompt in prompts], kept)]
        mark_first_token()
        while len(steps) < new_tokens:
            steps.append(next_tokens([[token] for token in steps[-1]], len(prompts[0]) + len(steps) - 1))
        return np.transpose(steps).tolist()

    return generate


def bandwidth_limit(model: str) -> Generate:
    """No model: for each step, all threads only read as many bytes as the step must, from memory beyond any cache."""
    from moemesh.convert.config_file import read_config
    from moemesh.convert.finding import find_files
    from moemesh.engine.planning.roofline import Traffic, decode_bytes
    from moemesh.model.families import build_model
    from moemesh.model.weights import Target

    size = decode_bytes(build_model(read_config(find_files(model)), Target()), Traffic(SEQUENCES, 64))
    parts = np.random.default_rng(0).integers(256, size=(THREADS, int(size) // THREADS), dtype=np.uint8)
    pool = ThreadPoolExecutor(THREADS)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        mark_first_token()
        list(pool.map(lambda part: [part.max() for _ in range(new_tokens - 1)], parts))
        return []

    return generate


ENGINES: dict[str, Callable[[str], Generate]] = {
    "moemesh": moemesh_engine,
    "moemesh/plain": moemesh_engine,
    "bandwidth": bandwidth_limit,
    "moemesh/int8": partial(moemesh_engine, quantize="int8"),
    "moemesh/int8_all": partial(moemesh_engine, quantize="int8_all"),
    "moemesh/fp8 cache": partial(moemesh_engine, cache_dtype="fp8"),
    "moemesh/mtp": partial(moemesh_engine, speculate="mtp", draft_model=os.environ.get("HEAD") or None),
    "moemesh/2 devices": partial(moemesh_engine, devices=2),
    "moemesh/speculate": partial(moemesh_engine, speculate=True),
    "moemesh/random": random_moemesh_engine,
    "transformers/random": random_transformers_engine,
    "llama.cpp/flash": partial(llama_cpp_engine, flash_attention=True),
    "llama.cpp/plain": partial(llama_cpp_engine, flash_attention=False),
    "Q8_0/flash": partial(llama_cpp_engine, flash_attention=True),
    "Q8_0/plain": partial(llama_cpp_engine, flash_attention=False),
    "transformers/eager": partial(transformers_engine, experts="eager"),
    "transformers/grouped": partial(transformers_engine, experts="grouped_mm"),
}


def main(name: str, model: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    generate = ENGINES[name](model)
    for line in sys.stdin:
        _marks.clear()
        start = time.perf_counter()
        tokens = generate(**json.loads(line))
        reply = {"prefill": _marks[0] - start, "decode": time.perf_counter() - _marks[0], "tokens": tokens}
        reply["kernels"] = _moemesh_engines[0].stats().kernels if _moemesh_engines else {}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
