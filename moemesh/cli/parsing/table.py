"""What each flag of SGLang and vLLM means here. After a change, run `python scripts/generate_flag_tables.py`.

The spellings are those of SGLang 1.0.1 and vLLM 0.36.0, with older ones that launch scripts still have. `Takes`
explains their suffixes.
"""

from moemesh.cli.parsing import readers as read
from moemesh.cli.parsing import speculation
from moemesh.cli.parsing.rows import Idle, Refused, Renamed, Row

SECRET_FLAGS = ("--api-key", "--admin-key", "--admin-api-key", "--hf-token", "--ssl-keyfile-password")
# For each setting that is a key, our environment variable and a peer's.
KEY_VARIABLES = {
    "api_key": ("MOEMESH_API_KEY", "VLLM_API_KEY"),
    "admin_key": ("MOEMESH_ADMIN_KEY", "SGLANG_ADMIN_API_KEY"),
}

_MESH = "[the mesh](#the-mesh)"
_HOSTS = "[many hosts](#many-hosts)"

# fmt: off
TABLE: tuple[Row, ...] = (
    # The model
    Renamed("--model-path=", "`--model`", "model"),
    Renamed("--tokenizer-path=", "`--tokenizer`", "tokenizer"),
    Renamed("--hf-overrides={} --json-model-override-args={}", "`--hf-overrides`", "hf_overrides", read.json_object),
    Renamed("--rope-scaling={}", "that field of `--hf-overrides`", "rope_scaling", read.json_object),
    Renamed("--rope-theta=", "likewise", "rope_theta", read.positive),
    Renamed("--dtype=", "also takes `bf16`, `float` and `fp32`. `half` and `float16` are refused", "dtype", read.dtype),
    Renamed("--kv-cache-dtype=", "`fp8` and `fp8_e4m3` are `--cache-dtype fp8`. `auto` and `bfloat16` have no effect, "
            "and others are refused", "cache_dtype", read.cache_dtype),
    Renamed("--quantization= -q=", "`experts_int8` is `--quantize int8`. A [format that moemesh reads]"
            "(models.md#quantised-formats) has no effect, so a checkpoint of floats stays one. Others are refused",
            "quantize", read.quantization),
    Renamed("--load-format=", "`dummy` is `--random-weights`. Loaders of safetensors have no effect, and others are "
            "refused", "random_weights", read.load_format),
    Renamed("--weight-loader-drop-cache-after-load --release-weight-page-cache", "`--drop-page-cache`",
            "drop_page_cache"),
    Renamed("--download-dir=", "`$HF_HUB_CACHE`", "$HF_HUB_CACHE"),
    Renamed("--hf-token=", "`$HF_TOKEN`", "$HF_TOKEN"),
    Renamed("--tool-call-parser=", "`--tool-format`, by [these names](#tool-call-parsers)", "tool_format",
            read.tool_parser),
    Renamed("--lora-paths=... --lora-modules=...", "[adapters to load](#adapters)", "adapters", read.adapters),
    Renamed("--max-lora-rank=", "`--lora-rank`, multiplied by [the number of adapters](#adapters)", "rank_of_each",
            read.count),
    Renamed("--max-loras= --max-loras-per-batch= --max-device-loras=", "that number", "adapter_count", read.count),
    Renamed("--speculative-algorithm= --speculative-algo= --spec-method=", "`--speculate`, by [these names]"
            "(#speculation)", "way_to_guess", speculation.algorithm),
    Renamed("--speculative-draft-model-path= --speculative-draft-model= --speculative-model= --spec-model=",
            "`--draft-model`", "draft_model"),
    Renamed("--num-speculative-tokens= --spec-tokens=", "`--draft-tokens`", "guess_count", read.count),
    Renamed("--speculative-config={} -sc={}", "those three, from `method`, `model` and `num_speculative_tokens`",
            "way_to_guess", speculation.config),
    Renamed("--speculative-num-steps=", "`--draft-tokens`, but for n-grams", "drafter_steps", read.count),
    Renamed("--speculative-num-draft-tokens=", "one more than `--draft-tokens`, since it counts the real token",
            "run_length", read.count),
    Renamed("--speculative-eagle-topk=", "guesses form a chain, as with 1. Other values have no effect", "branches",
            speculation.branches),

    # The mesh and the hosts
    Renamed("--device=", "`cpu` is `$JAX_PLATFORMS`. `auto`, `cuda` and `gpu` have no effect, and others are refused",
            "$JAX_PLATFORMS", read.device),
    Renamed("--tp-size= --tensor-parallel-size= -tp=", _MESH, "tp_counts_devices", read.tensor_size),
    Renamed("--dp-size= --data-parallel-size= --dp= -dp=", _MESH, "dp_size", read.count),
    Renamed("--enable-dp-attention", _MESH, "dp_is_attention"),
    Renamed("--attn-dp-size= --attention-data-parallel-size=", _MESH, "attention_dp_size", read.count),
    Renamed("--nnodes= -n=", "`--num-processes`. With 1, the rank and the address have no effect", "num_processes",
            read.count),
    Renamed("--node-rank= -r=", "`--process-id`", "process_id", read.index),
    Renamed("--dist-init-addr= --nccl-init-addr=", "`--coordinator`", "coordinator"),
    Renamed("--master-addr= --data-parallel-address= -dpa=", "the host of `--coordinator`", "first_host"),
    Renamed("--master-port=", "its port, 29501 by default", "first_port", read.index),
    Renamed("--data-parallel-rpc-port= -dpp=", "its port, without `--master-port`", "first_rpc_port", read.index),
    Renamed("--data-parallel-size-local= -dpl=", _HOSTS, "local_dp_size", read.index),
    Renamed("--data-parallel-start-rank= -dpr=", _HOSTS, "first_local_rank", read.index),
    Renamed("--num-redundant-experts=", "`--redundant-experts`", "redundant_experts", read.index),
    Renamed("--eplb-config={}", "`num_redundant_experts` is `--redundant-experts`, and `step_interval` is "
            "`--eplb-rebalance-num-iterations`. Other fields have no effect", "eplb_config", read.eplb_config),
    Renamed("--init-expert-location=", "`--placement`", "placement", read.placement),

    # Sizes
    Renamed("--max-model-len= --context-length=", "`--max-context`", "max_context", read.size),
    Renamed("--mem-fraction-static=", "`--memory-fraction`", "memory_fraction", read.fraction),
    Renamed("--gpu-memory-utilization= --device-memory-utilization=", "the `--memory-fraction` at which [JAX takes "
            "that share](plan.md#a-share-of-the-memory), such as 0.826 for 0.9", "jax_share", read.fraction),
    Renamed("--max-num-seqs=", "`--max-sequences`", "row_sequences", read.size),
    Renamed("--max-running-requests=", "`--max-sequences`, divided among the rows of DP attention", "group_sequences",
            read.size),
    Renamed("--max-num-batched-tokens=", "`--max-batch-tokens`, up to 65,536", "row_step_tokens", read.size),
    Renamed("--chunked-prefill-size=", "the same, divided among the rows of DP attention", "group_step_tokens",
            read.size),
    Renamed("--max-total-tokens=", "`--cache-tokens`, multiplied by the data rows", "row_cache_tokens", read.size),
    Renamed("--enable-prefix-caching", "`--prefix-cache`", "prefix_cache"),
    Renamed("--disable-radix-cache", "`--no-prefix-cache`", "prefix_cache", read.opposite),
    Renamed("--enable-hierarchical-cache --enable-hicache", "`--host-cache-tokens`, sized by the next two",
            "has_host_cache"),
    Renamed("--hicache-ratio=", "that many times the tokens of the devices' cache; 2 by default", "host_cache_ratio",
            read.amount),
    Renamed("--hicache-size=", "in its place, the tokens that fit this many GB for each device", "host_cache_gb",
            read.amount),
    Renamed("--kv-offloading-size=", "`--host-cache-tokens`: those that fit this many GiB for each data row",
            "offloaded_gib", read.amount),

    # The server
    Renamed("--served-model-name=+", "further names are `--model-aliases`", "served_model_name", read.model_names),
    Renamed("--api-key=+", "takes one key. Several are refused", "api_key", read.one_key),
    Renamed("--admin-api-key=+ --admin-key=+", "`--admin-key`", "admin_key", read.one_key),
    Renamed("--ssl-certfile=", "`--tls-cert`", "tls_cert"),
    Renamed("--ssl-keyfile=", "`--tls-key`", "tls_key"),
    Renamed("--allowed-origins={}", "`--cors-origins`, as a JSON list", "cors_origins", read.origins),
    Renamed("--max-num-queued-reqs=", "`--max-queue`", "max_queue", read.size),
    Renamed("--max-queued-requests=", "`--max-queue`, with the sequences that may run added", "max_waiting", read.size),
    Renamed("--enable-priority-scheduling", "`--high-priority-first`", "has_priorities"),
    Renamed("--schedule-low-priority-values-first", "undoes that", "high_priority_first", read.opposite),
    Renamed("--enable-response-store", "turned off, it is `--max-stored-mib 0`", "max_stored_mib", read.response_store),
    Renamed("--shutdown-timeout=", "`--drain-seconds`", "drain_seconds", read.seconds),
    Renamed("--log-level=", "also takes `trace`, `warn` and `fatal`", "log_level", read.log_level),
    Renamed("--uvicorn-log-level= --log-level-http=", "`--log-level`, if that is not given", "http_log_level",
            read.log_level),
    Renamed("--decode-log-interval=", "`--log-interval`, at 4 steps to the second", "log_interval",
            read.steps_as_seconds),
    Renamed("--disable-log-stats", "`--log-interval 0`", "log_interval", read.no_interval),

    Idle("--trust-remote-code --code-revision= --model-impl=", "moemesh has its own code for each model, and never "
         "runs a checkpoint's"),
    Idle("--ep-size= --expert-parallel-size= --ep= --enable-expert-parallel -ep --enable-ep-moe",
         "experts are always spread over all devices"),
    Idle("--enable-dp-lm-head --moe-dense-tp-size= --moe-dp-size= --dcp-size= --decode-context-parallel-size= -dcp= "
         "--attn-cp-size= --enable-prefill-cp --enable-nsa-prefill-context-parallel --cp-strategy=",
         "attention, dense layers and the vocabulary are split over `--tp` devices"),
    Idle("--enable-metrics --enable-metrics-for-all-schedulers",
         "`/metrics` is always served. It needs the key, unless `--open-metrics` is given"),
    Idle("--enable-fp32-lm-head", "the logits are always float32"),
    Idle("--enable-auto-tool-choice --enable-lora --enable-cache-report --enable-prompt-tokens-details "
         "--enable-request-id-headers --enable-sleep-mode --enable-memory-saver --enable-weights-cpu-backup "
         "--enable-return-routed-experts --enable-chunked-prefill --enable-mixed-chunk --async-scheduling "
         "--enable-server-load-tracking", "it is always on"),
    Idle("--reasoning-parser= --enable-reasoning", "reasoning is always set apart, by the model's own markers"),
    Idle("--attention-backend= --prefill-attention-backend= --decode-attention-backend= --attention-config={} -ac={} "
         "--nsa-prefill-backend= --nsa-decode-backend= --dsa-prefill-backend= --dsa-decode-backend= "
         "--linear-attn-backend= --linear-attn-prefill-backend= --linear-attn-decode-backend= --mamba-backend= "
         "--gdn-prefill-backend= --kda-prefill-backend= --moe-runner-backend= --moe-backend= --linear-backend= "
         "--fp8-gemm-backend= --fp4-gemm-backend= --sampling-backend= --lora-backend= --kernel-config={} "
         "--enable-flashinfer-autotune --disable-flashinfer-autotune --flashinfer-mxfp4-moe-precision= "
         "--disable-shared-experts-fusion --enable-fused-qk-norm-rope --disable-cascade-attn "
         "--triton-attention-num-kv-splits=",
         "moemesh has its own kernels; see `--kernels`"),
    Idle("--enforce-eager --disable-cuda-graph --disable-decode-cuda-graph --disable-prefill-cuda-graph "
         "--disable-cuda-graph-padding --disable-piecewise-cuda-graph --enable-piecewise-cuda-graph "
         "--cuda-graph-max-bs= --cuda-graph-max-bs-decode= --cuda-graph-max-bs-prefill= --cuda-graph-bs=N... "
         "--cuda-graph-bs-decode=N... --cuda-graph-bs-prefill=N... --cuda-graph-backend-decode= "
         "--cuda-graph-backend-prefill= --cuda-graph-config={} --cuda-graph-sizes=N... --cudagraph-capture-sizes=N... "
         "--max-cudagraph-capture-size= --max-seq-len-to-capture= --compilation-config={} -cc={} "
         "--optimization-level= -O= -O0 -O1 -O2 -O3 --performance-mode= --enable-torch-compile "
         "--torch-compile-max-bs= --skip-server-warmup --warmups=",
         "XLA compiles every step, and a server does so before it answers"),
    Idle("--moe-a2a-backend= --all2all-backend= --enable-deepep-moe --deepep-mode= --deepep-config={} "
         "--enable-two-batch-overlap --enable-single-batch-overlap --enable-dbo --disable-custom-all-reduce "
         "--enable-flashinfer-allreduce-fusion --flashinfer-allreduce-fusion-backend= --enable-symm-mem "
         "--enable-nccl-nvls --enable-p2p-check --pre-warm-nccl --nccl-port=",
         "XLA runs the collectives; see `--exchange`"),
    Idle("--eplb-algorithm= --ep-dispatch-algorithm= --expert-placement-strategy= --expert-distribution-recorder-mode= "
         "--expert-distribution-recorder-buffer-size= --enable-expert-distribution-metrics",
         "the experts' load is always counted, and there is one way to balance it"),
    Idle("--distributed-executor-backend= --data-parallel-backend= -dpb= --use-ray --headless --api-server-count= "
         "-asc= --tokenizer-worker-num= --detokenizer-worker-num= --disable-frontend-multiprocessing",
         "each host runs this command once, as one process, and only the first listens"),
    Idle("--watchdog-timeout= --soft-watchdog-timeout= --dist-timeout= --distributed-timeout-seconds=",
         "a step counts as hung after 10 minutes, and hosts wait as long for each other"),
    Idle("--schedule-policy= --scheduling-policy= --schedule-conservativeness= --load-balance-method= "
         "--max-prefill-tokens= --long-prefill-token-threshold= --disable-overlap-schedule "
         "--num-continuous-decode-steps= --num-scheduler-steps= --scheduler-recv-interval= --sleep-on-idle",
         "there is one scheduler, which goes by priority and then by arrival"),
    Idle("--page-size= --block-size=", "a page holds 16 tokens"),
    Idle("--max-mamba-cache-size= --mamba-full-memory-ratio= --mamba-scheduler-strategy= --mamba-cache-mode= "
         "--mamba-radix-cache-strategy= --mamba-cache-dtype= --mamba-ssm-dtype= --mamba-ssm-cache-dtype= "
         "--swa-full-tokens-ratio= --disable-hybrid-swa-memory --disable-hybrid-kv-cache-manager "
         "--disable-chunked-prefix-cache --radix-eviction-policy= --prefix-caching-hash-algo=",
         "moemesh lays out the cache from the model and `--max-sequences`"),
    Idle("--swap-space=", "a preempted request is computed again, but for what the prefix cache still has"),
    Idle("--hicache-write-policy= --hicache-io-backend= --hicache-mem-layout= --kv-offloading-backend=",
         "there is one way to keep prefixes on the host; see `--host-cache-tokens`"),
    Idle("--max-loaded-loras= --max-host-loras= --max-cpu-loras= --lora-dtype= --fully-sharded-loras",
         "loaded adapters share one pool on the devices; see `--lora-rank`"),
    Idle("--speculative-attention-mode= --speculative-dspark-block-size= --speculative-draft-attention-backend= "
         "--speculative-moe-runner-backend= --speculative-moe-a2a-backend= --enable-multi-layer-eagle",
         "moemesh has one way to run a drafter"),
    Idle("--speculative-adaptive", "the depth always follows the acceptance and the batch"),
    Idle("--model-loader-extra-config={} --safetensors-load-strategy= --weight-loader-disable-mmap "
         "--weight-loader-prefetch-checkpoints --max-parallel-loading-workers= --enable-ep-weight-filter "
         "--use-tqdm-on-load", "each device reads its own part of the checkpoint"),
    Idle("--grammar-backend= --guided-decoding-backend=", "llguidance enforces every schema and grammar"),
    Idle("--skip-tokenizer-init", "the tokenizer is loaded if there is one, and requests may hold text or ids"),
    Idle("--chat-template-content-format=", "moemesh finds out whether the template takes text or a list of parts"),
    Idle("--language-model-only --language-only --disable-multimodal --limit-mm-per-prompt={} --mm-encoder-tp-mode= "
         "--mm-processor-cache-gb= --mm-processor-cache-type= --mm-processor-kwargs={} --mm-attention-backend= "
         "--mm-enable-dp-encoder --skip-mm-profiling --allowed-local-media-path= --mm-feature-transport=",
         "moemesh reads only text"),
    Idle("--seed= --random-seed=", "each request has its own `seed`"),
    Idle("--max-logprobs=", "a request may ask for up to 20"),
    Idle("--stream-interval=", "tokens are sent as they come"),
    Idle("--log-requests --log-requests-level= --enable-log-requests --disable-log-requests --enable-log-outputs "
         "--max-log-len= --disable-uvicorn-access-log --enable-request-time-stats-logging --show-time-cost",
         "each request has one line in the log, at the level `info` and without its text"),
    Idle("--allowed-methods={} --allowed-headers={}", "the allowed origins may use every route, with any header"),
    Idle("--disable-fastapi-docs", "there is no such page"),

    Refused("--pp-size= --pipeline-parallel-size= --pp= -pp=",
            "every device has a part of every layer. Count the stages in `--tp-size` or `--dp-size`", unless=("1",)),
    Refused("--prefill-context-parallel-size= -pcp=",
            "a prompt runs in one data row. Count those devices in `--tp-size` or `--dp-size`", unless=("1",)),
    Refused("--data-parallel-rank= -dpn= --data-parallel-hybrid-lb --data-parallel-external-lb",
            "the first host takes all requests. For a balancer of your own, start separate servers"),
    Refused("--disaggregation-mode=", "one server both prefills and decodes", unless=("null",)),
    Refused("--kv-transfer-config={} --kv-events-config={} --disaggregation-transfer-backend= "
            "--disaggregation-bootstrap-port= --disaggregation-ib-device= --hicache-storage-backend= --enable-lmcache",
            "the cache is not shared with other processes"),
    Refused("--lora-target-modules=...", "an adapter applies to every module that it has. Leave it out",
            unless=("all",)),
    Refused("--cpu-offload-gb=", "weights stay on the devices; `moemesh plan` says how many it takes", unless=("0",)),
    Refused("--kv-cache-memory-bytes= --kv-cache-memory= --num-gpu-blocks-override=",
            "size the cache with `--cache-tokens` or `--memory-fraction`"),
    Refused("--base-gpu-id= --device-ids=", "choose GPUs with `$CUDA_VISIBLE_DEVICES`", unless=("0",)),
    Refused("--generation-config= --sampling-defaults=", "the defaults are the checkpoint's. Set others in requests",
            unless=("auto", "model")),
    Refused("--override-generation-config={} --preferred-sampling-params={} --default-chat-template-kwargs={} "
            "--return-tokens-as-token-ids --enable-force-include-usage --allow-auto-truncate",
            "it changes what every request means. Set it in the requests"),
    Refused("--logprobs-mode=", "set `logprobs_mode` in the requests", unless=("raw_logprobs",)),
    Refused("--incremental-streaming-output --stream-output", "each event of `/generate` has all the text so far"),
    Refused("--task= --runner= --convert= --is-embedding --pooler-config={}",
            "every model both generates and embeds, and a request chooses its `pooling`",
            unless=("auto", "generate", "none")),
    Refused("--tokenizer-mode= --config-format=", "moemesh reads Hugging Face's files, and knows the models that "
            "have no chat template",
            unless=("auto", "hf", "slow", "deepseek_v32", "deepseek_v4", "glm5_next", "hy_v4", "kimi_k3")),
    Refused("--tokenizer-revision= --hf-config-path= --hf-chat-template-name=",
            "give the files with `--tokenizer` or `--chat-template`, or the fields with `--hf-overrides`"),
    Refused("--enable-deterministic-inference --disable-sliding-window --enable-deepseek-v4-fp4-indexer "
            "--enable-fp4-indexer",
            "it changes the model's arithmetic, and moemesh has no such mode"),
    Refused("--additional-config={} --structured-outputs-config={} --reasoning-config={}",
            "its fields may change answers, and moemesh reads none of them"),
    Refused("--weight-version=", "versions count the updates, unless an update names its own", unless=("default",)),
    Refused("--enable-multimodal", "moemesh reads only text"),
    Refused("--tool-parser-plugin= --reasoning-parser-plugin= --logits-processors=... --enable-custom-logit-processor "
            "--middleware= --worker-cls= --worker-extension-cls= --tool-server=", "moemesh runs no plug-ins or tools"),
    Refused("--ssl-cert-reqs=", "clients' certificates are not checked. Put a proxy in front", unless=("0",)),
    Refused("--ssl-ca-certs= --ssl-ciphers= --ssl-keyfile-password= --enable-ssl-refresh",
            "TLS takes one certificate and its unencrypted key, read at the start. Put a proxy in front"),
    Refused("--allow-credentials", "a page sends its key in a header, and never a cookie"),
    Refused("--root-path= --fastapi-root-path= --uds=", "the server listens on `--host` and `--port`, at `/`"),
    Refused("--grpc-mode --smg-grpc-mode --grpc", "gRPC is always served, on `--grpc-port`"),
    Refused("--otlp-traces-endpoint= --enable-trace", "moemesh sends no traces"),
)
# fmt: on
