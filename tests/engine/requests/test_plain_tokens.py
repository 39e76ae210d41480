"""Plain tokens skip `on_token`. A request with log-probabilities has none, and so is the reference."""

from moemesh import Delta
from moemesh.engine.results import text_delta


def test_a_text_delta_has_every_field():
    assert text_delta(3, "a", 7) == Delta(index=3, text="a", token_ids=[7], logprobs=None)


def test_plain_tokens_change_no_delta_and_no_completion(engine):
    options = {"n": 8, "max_tokens": 40, "temperature": 3, "seed": 0, "stop": ["ab", "\n"], "stop_token_ids": [70]}
    prompt = [5]

    def pieces(**more):
        deltas = sorted(engine.stream(prompt, **options, **more), key=lambda delta: delta.index)
        ends = [(end.text, end.token_ids, end.stop) for delta in deltas if (end := delta.completion)]
        return [(delta.index, delta.text, delta.token_ids, delta.finish_reason) for delta in deltas], ends

    want, ends = pieces(logprobs=0)
    before = engine.stats().generated_tokens
    assert pieces() == (want, ends)
    assert engine.stats().generated_tokens - before == len(want)
    assert [(end.text, end.token_ids, end.stop) for end in engine.generate(prompt, **options)] == ends
    assert len({stop for _, _, stop in ends}) > 1


def test_an_aborted_stream_has_the_text_of_its_plain_tokens(engine):
    stream = engine.stream([5], max_tokens=250, ignore_eos=True, stop="never", temperature=3, seed=0)
    deltas = [next(stream) for _ in range(9)]
    engine.pause("abort")
    engine.resume()
    deltas += stream
    assert "".join(delta.text for delta in deltas) == deltas[-1].completion.text
