"""SGLang's and vLLM's flags. The launch lines are in the manner of their cookbooks."""

import json
import runpy
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from moemesh import cli
from moemesh.cli.flags import given_keywords
from moemesh.cli.parsing.readers import TOOL_PARSERS
from moemesh.cli.parsing.rows import Idle, Refused, Takes
from moemesh.cli.parsing.table import TABLE
from moemesh.engine.arguments import ENGINE_ARGS, EngineArgs, HostCacheSize
from moemesh.serve.settings import SETTINGS, Settings
from moemesh.text.tools import FORMATS
from tests.cli.parsing import error, meaning, notes, parse
from tests.serve.batch.files import request, write_lines
from tests.support import run_script

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}

# Each with the line in our own flags that means the same.
LAUNCH_LINES = {
    "sglang-deepseek": (
        "--model deepseek-ai/DeepSeek-V3.2 --tp 8 --ep 8 --dp 8 --enable-dp-attention --trust-remote-code "
        "--tool-call-parser deepseekv32 --reasoning-parser deepseek-v3 --max-running-requests 256",
        "deepseek-ai/DeepSeek-V3.2 --devices 8 --tp 1 --tool-format deepseek_v32 --max-sequences 32",
    ),
    "sglang-deepseek-on-four-hosts": (
        "--model-path /models/r1 --tp-size 32 --dp-size 16 --ep-size 32 --enable-dp-attention --enable-dp-lm-head "
        "--moe-dense-tp-size 1 --nnodes 4 --node-rank 3 --dist-init-addr node0:5000 --dist-timeout 3600 "
        "--moe-a2a-backend deepep --deepep-mode auto --enable-eplb --ep-num-redundant-experts 32 "
        "--chunked-prefill-size 65536 --max-total-tokens 100k --cuda-graph-bs 1 8 64 --disable-radix-cache",
        "/models/r1 --devices 32 --tp 2 --num-processes 4 --process-id 3 --coordinator node0:5000 --enable-eplb "
        "--redundant-experts 32 --max-batch-tokens 4096 --cache-tokens 1600000 --no-prefix-cache",
    ),
    "sglang-kimi": (
        "--model-path nvidia/Kimi-K2.6-NVFP4 --quantization modelopt_fp4 --tp-size 8 --context-length 65536 "
        "--tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --kv-cache-dtype fp8_e4m3 "
        "--enable-metrics --page-size 64 --host 0.0.0.0 --port 30000",
        "nvidia/Kimi-K2.6-NVFP4 --devices 8 --tp 8 --max-context 65536 --tool-format kimi_k2 --host 0.0.0.0 "
        "--port 30000 --cache-dtype fp8",
    ),
    "sglang-qwen": (
        f"--model-path Qwen/Qwen3-235B-A22B --attn-dp-size 2 --tp-size 8 --tool-call-parser qwen25 "
        f"--json-model-override-args '{json.dumps(YARN)}' --decode-log-interval 40 --enable-priority-scheduling",
        f"Qwen/Qwen3-235B-A22B --devices 8 --tp 4 --tool-format qwen --hf-overrides '{json.dumps(YARN)}' "
        "--log-interval 10 --high-priority-first",
    ),
    "sglang-glm": (
        "--model zai-org/GLM-5 --tp 8 --tool-call-parser glm47 --reasoning-parser glm45 --nsa-decode-backend trtllm "
        "--chunked-prefill-size 131072 --mem-fraction-static 0.80 --watchdog-timeout 1200 "
        "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 4 --speculative-draft-model-path zai-org/GLM-5",
        "zai-org/GLM-5 --tp 8 --tool-format glm --max-batch-tokens 65536 --memory-fraction 0.8 "
        "--speculate mtp --draft-tokens 3",
    ),
    "sglang-gpt-oss": (
        "--model-path openai/gpt-oss-120b --load-format dummy --tp-size 4 --nnodes 1 --node-rank 0 "
        "--chunked-prefill-size -1 --attention-backend triton --tool-call-parser gpt-oss --cuda-graph-max-bs 16",
        "openai/gpt-oss-120b --random-weights --devices 4 --tp 4 --tool-format harmony",
    ),
    "vllm-deepseek": (
        "deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 --dtype auto "
        "--kv-cache-dtype auto --tool-call-parser deepseek_v32 --pipeline-parallel-size 1 --max-model-len -1",
        "deepseek-ai/DeepSeek-V3.2 --devices 8 --tp 8 --tool-format deepseek_v32 --dtype bfloat16",
    ),
    "vllm-kimi-on-the-second-host": (
        "moonshotai/Kimi-K2-Instruct --headless --data-parallel-start-rank 8 --served-model-name kimi k2 "
        "--data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-address node0 "
        "--data-parallel-rpc-port 7000 --enable-expert-parallel --max-num-batched-tokens 8192 --max-num-seqs 256 "
        "--gpu-memory-utilization 0.85 --enable-auto-tool-choice",
        "moonshotai/Kimi-K2-Instruct --served-model-name kimi --model-aliases k2 --devices 16 --num-processes 2 "
        "--process-id 1 --coordinator node0:7000 --max-batch-tokens 8192 --max-sequences 256 "
        "--memory-fraction 0.7764",
    ),
    "vllm-qwen": (
        "Qwen/Qwen3.5-397B-A17B-FP8 -dp 4 -tp 2 -ep --language-model-only --mm-encoder-tp-mode data -O3 "
        "--enable-prefix-caching --tool-call-parser qwen3_coder --max_model_len=256K -cc.cudagraph_mode=PIECEWISE",
        "Qwen/Qwen3.5-397B-A17B-FP8 --devices 8 --tp 2 --prefix-cache --tool-format qwen_coder --max-context 262144",
    ),
    "vllm-glm": (
        "--model zai-org/GLM-5-FP8 -tp 16 --nnodes 2 --master-addr node0 --no-enable-prefix-caching "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens 3",
        "zai-org/GLM-5-FP8 --devices 16 --tp 16 --num-processes 2 --process-id 0 --coordinator node0:29501 "
        "--no-prefix-cache --speculate ngram --draft-tokens 3",
    ),
    "vllm-gpt-oss": (
        "openai/gpt-oss-20b --async-scheduling --tool-call-parser openai --api-key token --disable-log-stats "
        """--allowed-origins '["https://a.example", "https://b.example"]' --max-cudagraph-capture-size 2048""",
        "openai/gpt-oss-20b --tool-format harmony --api-key token --log-interval 0 --cors-origins https://a.example "
        "--cors-origins https://b.example",
    ),
}


@pytest.mark.parametrize(("theirs", "ours"), LAUNCH_LINES.values(), ids=LAUNCH_LINES)
def test_a_launch_line_means_what_ours_does(theirs, ours):
    assert meaning(theirs) == meaning(ours)
    keywords = given_keywords(parse(theirs), ENGINE_ARGS)
    EngineArgs.from_keywords(keywords.pop("model"), keywords)
    Settings.from_keywords(given_keywords(parse(theirs), SETTINGS))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--tp 4", {"tp": 4}),
        ("--tp 2 --dp 2 --devices 4", {"tp": 2, "devices": 4}),
        ("--tp-size 4 --attn-dp-size 2 --dp-size 3", {"tp": 2, "devices": 12}),
        ("--tp-size 2 --tensor-parallel-size 2 --enable-dp-attention", {"tp": 2, "devices": 2}),
        ("--tp-size 2 --dp-size 2 --max-running-requests 9", {"tp": 2, "devices": 4, "max_sequences": 9}),
        ("--context-length 25.6k --max-total-tokens 1Mi", {"max_context": 25600, "cache_tokens": 2**20}),
        ("--max-model-len 1 --max-model-len 2", {"max_context": 2}),
        ("--max-queued-requests 10 --max-running-requests 4", {"max_queue": 14, "max_sequences": 4}),
        ("--dtype float -q experts_int8", {"dtype": "float32", "quantize": "int8"}),
        ("--enable-priority-scheduling --schedule-low-priority-values-first", {}),
        ("--ssl-certfile c --ssl-keyfile k --admin-api-key a", {"tls_cert": "c", "tls_key": "k", "admin_key": "a"}),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 7", {"speculate": "ngram", "draft_tokens": 6}),
        ("--speculative-algo NEXTN --speculative-draft-model-path h", {"speculate": "mtp", "draft_model": "h"}),
        (
            "--speculative-algo STANDALONE --speculative-draft-model d --speculative-num-steps 4 "
            "--speculative-eagle-topk 2 --speculative-num-draft-tokens 7",
            {"speculate": "draft", "draft_model": "d", "draft_tokens": 4},
        ),
        ("-sc.method deepseek_mtp -sc.num_speculative_tokens 1", {"speculate": "mtp", "draft_tokens": 1}),
        ("-sc.model d -sc.num_speculative_tokens 99", {"speculate": "draft", "draft_model": "d", "draft_tokens": 63}),
        ("--speculative-model [ngram] --num-speculative-tokens 2", {"speculate": "ngram", "draft_tokens": 2}),
        ("--speculate mtp --speculative-num-steps 2", {"speculate": "mtp", "draft_tokens": 2}),
        ("--speculate 7 --speculative-num-steps 2 --hicache-size 9", {"speculate": 7}),
        ("--enable-hierarchical-cache", {"host_cache_tokens": HostCacheSize(2, "times the devices' cache")}),
        ("--enable-hierarchical-cache --host-cache-tokens 64", {"host_cache_tokens": 64}),
        (
            "--enable-hierarchical-cache --hicache-ratio 3 --hicache-size 200",
            {"host_cache_tokens": HostCacheSize(2e11, "bytes for each device")},
        ),
        ("--kv-offloading-size 0.5", {"host_cache_tokens": HostCacheSize(2**29, "bytes for each data row")}),
        ("""--eplb-config '{"num_redundant_experts": 8, "window_size": 5}'""", {"redundant_experts": 8}),
        ("--hf-overrides.a.b 1e6 --hf-overrides.a.c='x y'", {"hf_overrides": {"a": {"b": 1e6, "c": "x y"}}}),
        ("--hf-overrides.a False", {"hf_overrides": {"a": False}}),
        ("--log-level WARN --uvicorn-log-level error", {"log_level": "warning"}),
        ("--log-level-http trace", {"log_level": "debug"}),
        ("--nnodes 2 --master-addr ::1", {"num_processes": 2, "process_id": 0, "coordinator": "[::1]:29501"}),
        ("--max-lora-rank 16 --max-loras 3", {"lora_rank": 48}),
        ("--max-lora-rank 8 --lora-paths a=x b=y", {"lora_rank": 16, "adapters": {"a": "x", "b": "y"}}),
        ("--lora-paths dir/x --lora-modules b=s3://y?k=v", {"adapters": {"dir/x": "dir/x", "b": "s3://y?k=v"}}),
        ("""--lora-paths '{"lora_name": "a", "lora_path": "x", "pinned": true}'""", {"adapters": {"a": "x"}}),
        ("""--lora-modules '{"name": "a", "path": "x", "base_model_name": "m"}'""", {"adapters": {"a": "x"}}),
        ("--lora-target-modules all --enable-response-store --device cuda", {}),
        ("--no-enable-response-store", {"max_stored_mib": 0}),
        (
            "--rope-scaling.factor 4 --hf-overrides.a 1 --rope-theta 1e6",
            {"hf_overrides": {"a": 1, "rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
        # Which word is MODEL
        ("--served-model-name a m", {"served_model_name": "a", "model": "m"}),
        ("--served-model-name a b m", {"served_model_name": "a", "model_aliases": ["b"], "model": "m"}),
        ("--model m --served-model-name a b", {"served_model_name": "a", "model_aliases": ["b"], "model": "m"}),
        ("--api-key k o/m", {"api_key": "k", "model": "o/m"}),
        ("--api-key k ''", {"api_key": "k"}),
        ("--api-key k .", {"api_key": "k", "model": "."}),
        ("--api-key k s3://b/m", {"api_key": "k", "model": "s3://b/m"}),
        ("--attention-backend fa3", {}),
        ("--cuda-graph-bs 1 2 m", {"model": "m"}),
        ("--speculate --trust-remote-code m", {"speculate": True, "model": "m"}),
        ("m --model other", {"model": "m"}),
    ],
)
def test_values_are_converted(line, values):
    assert meaning(line) == values


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dtype half", "does not compute in float16"),
        ("--kv-cache-dtype fp8_e5m2", "the cache has the model's type"),
        ("-pp 2", "-pp '2' is not supported"),
        ("--speculative-algorithm EAGLE3", "'EAGLE3' is not supported"),
        ("--speculate mtp --speculative-algorithm NGRAM", "disagree on speculate"),
        ("""--speculative-config '{"method": "eagle"}'""", "'eagle' is not supported"),
        ("--quantization awq", "'awq' is not supported"),
        ("--load-format gguf", "'gguf' is not supported"),
        ("--tool-call-parser xlam", "qwen_coder"),
        ("--tp 2 --tp-size 4", "--tp and --tp-size disagree on tp: 2 or 4"),
        ("--devices 8 --tp-size 4", "disagree on devices: 8 or 4"),
        ("--max-context 8 --context-length 9", "disagree"),
        ("--max-num-seqs 8 --max-running-requests 9", "disagree"),
        ("--enable-prefix-caching --disable-radix-cache", "disagree"),
        ("m --model-path other", "--model-path and MODEL disagree"),
        ("--tp 6 --dp 4 --enable-dp-attention", "--dp 4 must divide"),
        ("--tp-size 0", "--tp-size must be an integer from 1"),
        ("--max-model-len 32q", "--max-model-len must be an integer"),
        ("--mem-fraction-static 85", "at most 1"),
        ("--nnodes 2", "--dist-init-addr"),
        ("--node-rank 1", "--nnodes"),
        ("-dp 4 -dpl 3", "equal shares"),
        ("--lora-paths a=x a=y", "'a' twice"),
        ("--lora-paths a=", "a name and a path"),
        ("--hf-overrides '[1]'", "JSON object"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "not an object"),
        ("--hf-overrides.rope_theta 1 --rope-theta 2", "disagree"),
        ("--device 2", "--devices says how many"),
        ("--lora-target-modules o_proj qkv_proj", "every module"),
        ("--port.a 1", "no fields"),
        ("--tensor-paralel-size 2 m", "unknown flag --tensor-paralel-size (the nearest is --tensor-parallel-size)"),
        ("--port-number 1", "the nearest is --port)"),
        ("--trust-remote", "the nearest is --trust-remote-code"),
        ("--pipeline-paralel-size 2", "--pipeline-parallel-size, which is not supported"),
        ("m --enforce-eager true", "unexpected argument 'true' after --enforce-eager"),
        ("--api-key --trust-remote-code m", "--api-key needs a value"),
    ],
)
def test_a_line_is_refused_with_its_cause(line, cause):
    assert cause in error(line)


def test_one_error_names_every_flag_that_must_go():
    message = error("m --pp-size 2 --kv-cache-dtype fp8_e5m2 --bogus 1 --enable-metrics")
    assert all(flag in message for flag in ("--pp-size", "--kv-cache-dtype", "--bogus"))


@pytest.mark.parametrize(
    "line",
    [
        "serve m --api-key other SECRET",
        "serve --model m --admin-key other SECRET",
        "serve --api-key other SECRET",
        "serve --admin-key other a/SECRET+/= --port 1",
        "serve m --api-key -SECRET",
        "serve m --api-kye SECRET",
        "serve m --api-kye=SECRET",
        "serve m --api-keySECRET",
        "serve m --api-key:SECRET",
        "serve '--api-key SECRET'",
        "serve --admin-key SECRET --admin-api-key SECRET2",
        "serve --ssl-keyfile-password SECRET",
        "serve m --hf-token a SECRET",
        "serve https://user:SECRET@host/a --model-path https://host/b?signature=SECRET",
        "serve --lora-paths =https://host/b?signature=SECRET",
        "generate Hi --api-key a SECRET",
        "plan m --api-key SECRET",
        "--api-key SECRET serve",
    ],
)
def test_no_error_prints_a_key(line):
    assert "SECRET" not in error(line, command="")


def test_the_cpu_can_be_asked_for():
    assert parse("--device cpu").effects.environment == {"JAX_PLATFORMS": "cpu"}


def example(flag, takes):
    return flag + {Takes.NOTHING: "", Takes.JSON: " {}"}.get(takes, " 7")


def test_every_idle_flag_changes_nothing_and_gets_one_line():
    for row in TABLE:
        if isinstance(row, Idle):
            line = "m --host ::1 " + " ".join(example(*each) for each in row.flags.items())
            assert meaning(line) == {"model": "m", "host": "::1"}
            assert notes(line) == [f"{flag} has no effect: {row.plain_text}" for flag in row.flags]


def test_a_field_that_sets_nothing_gets_a_line():
    line = """--eplb-config.window_size 5 -sc '{"method": "ngram", "prompt_lookup_max": 4}' """
    line += """--lora-paths '{"lora_name": "a", "lora_path": "x", "pinned": true}'"""
    fields = [note.split("'")[2] for note in notes(line) if "has no effect" in note]
    assert fields == ["window_size", "prompt_lookup_max", "pinned"]


def test_every_refused_flag_is_refused_unless_it_is_off():
    for row in TABLE:
        for flag, takes in row.flags.items() if isinstance(row, Refused) else ():
            assert row.plain_text in error(example(flag, takes))
            for value in ["false"] if takes is Takes.NOTHING else row.unless[:1]:
                assert meaning(f"{flag}={value}") == {}


def test_no_flag_is_in_two_rows():
    flags = [flag for row in TABLE for flag in row.flags]
    assert sorted(flags) == sorted(set(flags))


def test_the_parsers_name_real_formats():
    assert set(TOOL_PARSERS) <= set(FORMATS)


def test_the_manual_has_the_table():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/generate_flag_tables.py"))
    page = script["PAGE"].read_text()
    assert page == script["with_tables"](page), "run `python scripts/generate_flag_tables.py`"


@pytest.mark.parametrize("command", ["generate Hi", "chat", "bench", "batch in out"])
def test_other_commands_take_them_too(command):
    line = "--model-path m -tp 2 --ssl-certfile c --trust-remote-code"
    assert meaning(line, command) == {"model": "m", "devices": 2, "tp": 2}
    assert "--ssl-certfile has no effect: only moemesh serve uses it" in notes(line, command)


@pytest.mark.parametrize("field", ["model", "adapter"])
def test_a_batch_may_name_the_adapters_of_its_flags(field, tmp_path):
    write_lines(tmp_path / "in", [request("0", prompt="Hi", **{field: "sql"})])
    line = f"batch {tmp_path}/in {tmp_path}/out --model-path m --lora-modules sql=adapters/sql"
    with patch("moemesh.load", side_effect=KeyboardInterrupt) as load:  # a request that is refused loads nothing
        cli.main(shlex.split(line))
    assert load.call_args.kwargs["adapters"] == {"sql": "adapters/sql"}


def test_our_own_flags_and_arguments_keep_their_meaning():
    values = meaning("--seed 3 --stop a --stop=-b --system '--tp-size is a flag' --temperature -1", "chat")
    assert values == {"seed": 3, "stop": ["a", "-b"], "system": "--tp-size is a flag", "temperature": -1}
    assert parse("--raw -- --tp-size", "generate").prompt == "--tp-size"
    assert parse("-", "generate").prompt == "-"
    assert parse("--served-model-name a in out", "batch").input == "in"
    assert notes("m --tp 2 --dtype float32 --api-key k --served-model-name a") == []


def test_defaults_that_differ_are_pointed_out():
    port, tp = notes("--model-path m --tp 2")
    assert "--port 30000" in port and "--tp-size 2" in tp
    assert "--host 0.0.0.0" in notes("m --max-model-len 8")[0]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [("api_key", "MOEMESH_API_KEY", "VLLM_API_KEY"), ("admin_key", "MOEMESH_ADMIN_KEY", "SGLANG_ADMIN_API_KEY")],
)
def test_a_peers_variable_is_the_key_unless_we_have_one(monkeypatch, name, ours, theirs):
    monkeypatch.setenv(theirs, "SECRET")
    assert getattr(parse(""), name) == "SECRET"
    (note,) = notes("")
    assert theirs in note and "SECRET" not in note
    assert getattr(parse(f"--{name} given"), name) == "given"

    monkeypatch.setenv(theirs, "")
    assert getattr(parse(""), name) is None and "sets no key" in notes("")[0]
    monkeypatch.setenv(theirs, "SECRET")
    monkeypatch.setenv(ours, "own")
    assert getattr(parse(""), name) is None  # `serve` reads that one itself


def test_the_lines_are_logged_and_the_hub_gets_its_variables(tmp_path):
    script = """
import contextlib, io, json, sys, moemesh.cli, moemesh.cli.serve
def serve(arguments):
    import huggingface_hub.constants
    hub = [huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.get_token()]
    print(json.dumps([*hub, "effects" in arguments, log.getvalue().splitlines()]))
moemesh.cli._COMMANDS = [command._replace(run=serve) for command in moemesh.cli._COMMANDS]
with contextlib.redirect_stderr(io.StringIO()) as log:
    moemesh.cli.main(sys.argv[1:])
"""
    line = f"serve m --host ::1 --download-dir {tmp_path} --hf-token t --trust-remote-code -tp 2"
    cache, token, has_effects, (idle, mesh) = run_script(script, *shlex.split(line))
    assert (cache, token, has_effects) == (str(tmp_path), "t", False)
    assert "--trust-remote-code has no effect" in idle and "--devices is 2, worked out from -tp" in mesh


def test_the_help_comes_before_any_error_and_lists_only_our_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.build_parser().parse_args(["serve", "--pp-size", "2", "--help"])
    printed = capsys.readouterr().out
    assert "--config FILE" in printed and "--lora-paths" in printed and "--enforce-eager" not in printed
