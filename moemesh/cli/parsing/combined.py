"""Works out the arguments and settings that take more than one of a peer's flags, or the mesh, to know."""

from moemesh.cli.flags import flag_name
from moemesh.cli.parsing.choices import Choice, Choices
from moemesh.declarations import Integer
from moemesh.defaults import MAX_RANK
from moemesh.engine.argument_checks import MAX_DRAFT_TOKENS, HostCacheSize
from moemesh.engine.arguments import ENGINE_ARGS
from moemesh.engine.runtime.gpu_shares import memory_fraction_within
from moemesh.errors import InputError

_FIRST_PORT = 29501  # vLLM's default for --master-port
_HOST_CACHE_RATIO = 2.0  # SGLang's default for --hicache-ratio
_USUAL_SEQUENCES = 256  # in a data row, on a GPU


def combine(choices: Choices) -> None:
    """Replaces every name that is not one of our keywords."""
    replicas = choices.value("dp_size", 1)
    attention_rows = _set_mesh(choices)
    _set_hosts_by_replicas(choices, replicas)
    _set_coordinator(choices)
    _settle_hosts(choices)
    _set_sizes(choices, attention_rows)
    _set_overrides(choices)
    _set_adapter_pool(choices)
    _set_host_cache(choices)
    _set_speculation(choices)
    _set_server(choices)


def _set_mesh(choices: Choices) -> int:
    """A peer's tensor group is one replica of the model. DP attention splits it into data rows; returns how many."""
    tp_size = choices.take("tp_counts_devices")
    replicas = choices.take("dp_size")
    attention = choices.take("attention_dp_size")
    switch = choices.take("dp_is_attention")
    if switch and switch.value and replicas and not attention:
        attention = replicas
        replicas = None
    elif switch and switch.value:
        choices.pass_over(switch.flag, "it goes with --dp-size, and without --attn-dp-size")

    sources = [source for source in (tp_size, replicas) if source] or ([attention] if attention else [])
    if not sources:
        return 1
    group = choices.value("tp", 1)
    choices.derive("devices", group * (replicas.value if replicas else 1), *sources)
    if attention is None:
        return 1

    if group % attention.value:
        raise InputError(f"{attention.flag} {attention.value} must divide the tensor-parallel size, which is {group}")
    choices.take("tp")
    choices.derive("tp", group // attention.value, attention)
    return attention.value


def _set_hosts_by_replicas(choices: Choices, replicas: int) -> None:
    """vLLM may describe its hosts by the replicas that each one holds."""
    local = choices.take("local_dp_size")
    first = choices.take("first_local_rank")
    if local is None:
        if first:
            choices.pass_over(first.flag, "it goes with --data-parallel-size-local")
        return

    first_rank = first.value if first else 0
    if local.value == 0 or replicas % local.value or first_rank % local.value:
        raise InputError(f"{local.flag} must divide --data-parallel-size and the start rank: hosts hold equal shares")
    choices.derive("num_processes", replicas // local.value, local)
    if first:
        choices.derive("process_id", first_rank // local.value, first)


def _set_coordinator(choices: Choices) -> None:
    host = choices.take("first_host")
    ports = [port for port in (choices.take("first_port"), choices.take("first_rpc_port")) if port]
    if host:
        name = f"[{host.value}]" if ":" in host.value and not host.value.startswith("[") else host.value
        choices.derive("coordinator", f"{name}:{ports.pop(0).value if ports else _FIRST_PORT}", host)
    for port in ports:
        choices.pass_over(port.flag, "the hosts meet at one address, the coordinator's")


def _settle_hosts(choices: Choices) -> None:
    """To a peer, the defaults are one host and rank 0, and one host needs no address. Our own flags have none."""
    names = ("num_processes", "process_id", "coordinator")
    given = {name: choices.by_name[name] for name in names if name in choices.by_name}
    of_peers = [choice for name, choice in given.items() if choice.flag != flag_name(name)]
    if not of_peers or choices.value("detect_cluster"):
        return

    if choices.value("num_processes", 1) > 1:
        if "coordinator" not in given:
            raise InputError(f"{given['num_processes'].flag} needs the first host's address, in --dist-init-addr")
        choices.by_name.setdefault("process_id", given["num_processes"]._replace(value=0))
    elif choices.value("process_id"):
        raise InputError(f"{given['process_id'].flag} needs the number of hosts, in --nnodes")
    else:
        for name, choice in given.items():
            choices.take(name)
            choices.pass_over(choice.flag, "there is one host")


def _set_sizes(choices: Choices, attention_rows: int) -> None:
    """vLLM's limits are those of a data row, as ours are. SGLang shares two of its own among a tensor group's rows."""
    _set_row_limit(choices, "max_sequences", choices.take("row_sequences"), rows=1)
    _set_row_limit(choices, "max_sequences", choices.take("group_sequences"), attention_rows)
    _set_row_limit(choices, "max_batch_tokens", choices.take("row_step_tokens"), rows=1)
    _set_row_limit(choices, "max_batch_tokens", choices.take("group_step_tokens"), attention_rows)

    cache = choices.take("row_cache_tokens")
    if cache:
        choices.derive("cache_tokens", cache.value * _data_rows(choices), cache)

    share = choices.take("jax_share")  # vLLM's counts a step's temporaries, so that servers can share a GPU
    if share:
        choices.derive("memory_fraction", memory_fraction_within(share.value), share)


def _set_row_limit(choices: Choices, name: str, limit: Choice | None, rows: int) -> None:
    if limit is None:
        return
    check = ENGINE_ARGS[name].check
    assert isinstance(check, Integer)
    share = max(limit.value // rows, 1)
    if share > check.high:
        choices.warn(f"{limit.flag} is lowered to {check.high} for each data row, the most in a step")
    choices.derive(name, min(share, check.high), limit)


def _set_overrides(choices: Choices) -> None:
    """Older releases of vLLM have flags for two fields of the config."""
    for name in ("rope_scaling", "rope_theta"):
        overrides = choices.by_name.get("hf_overrides")
        if overrides and name in overrides.value:
            choices.offer(name, overrides._replace(value=overrides.value[name]))
        field = choices.take(name)
        if field:
            fields = {**choices.value("hf_overrides", {}), name: field.value}
            choices.by_name["hf_overrides"] = (overrides or field)._replace(value=fields)


def _set_adapter_pool(choices: Choices) -> None:
    rank = choices.take("rank_of_each")
    count = choices.take("adapter_count")
    if rank:
        adapters = max(count.value if count else 1, len(choices.value("adapters", ())))
        if rank.value * adapters > MAX_RANK:
            choices.warn(f"{rank.flag} gets room for ranks that add up to {MAX_RANK}, the most that the pool holds")
        choices.derive("lora_rank", min(rank.value * adapters, MAX_RANK), rank)
    elif count:
        choices.pass_over(count.flag, "without --max-lora-rank, --lora-rank sizes the adapters' pool")


def _set_host_cache(choices: Choices) -> None:
    switch = choices.take("has_host_cache")
    ratio = choices.take("host_cache_ratio")
    gigabytes = choices.take("host_cache_gb")
    if not (switch and switch.value):
        for size in filter(None, (ratio, gigabytes)):
            choices.pass_over(size.flag, "it goes with --enable-hierarchical-cache")
    elif gigabytes and gigabytes.value:
        choices.derive("host_cache_tokens", HostCacheSize(gigabytes.value * 1e9, "bytes for each device"), gigabytes)
        if ratio:
            choices.pass_over(ratio.flag, f"{gigabytes.flag} gives the size")
    elif ratio or "host_cache_tokens" not in choices.by_name:
        multiple = ratio.value if ratio else _HOST_CACHE_RATIO
        choices.derive("host_cache_tokens", HostCacheSize(multiple, "times the devices' cache"), ratio or switch)

    offloaded = choices.take("offloaded_gib")
    if offloaded and offloaded.value:
        choices.derive(
            "host_cache_tokens", HostCacheSize(offloaded.value * 2**30, "bytes for each data row"), offloaded
        )


def _set_speculation(choices: Choices) -> None:
    way = choices.take("way_to_guess")
    draft_model = choices.by_name.get("draft_model")
    if not way and draft_model and draft_model.flag in ("--speculative-model", "--spec-model"):
        way = draft_model._replace(value="ngram" if draft_model.value == "[ngram]" else "draft")  # as vLLM takes it
    if draft_model and way and way.value != "draft" and draft_model.value in (choices.value("model"), "[ngram]"):
        choices.take("draft_model")  # SGLang's scripts name the model again for its own head
    if way:
        choices.derive("speculate", way.value, way)

    guesses = choices.take("guess_count")
    steps = choices.take("drafter_steps")
    run = choices.take("run_length")
    name = choices.value("speculate")
    if not isinstance(name, str):
        for count in filter(None, (guesses, steps, run)):
            choices.pass_over(count.flag, "no speculative algorithm is named")
        return

    if steps and name == "ngram":
        choices.pass_over(steps.flag, "n-grams need no drafter")
        steps = None
    if steps and run and run.value != steps.value + 1:
        choices.pass_over(run.flag, f"guesses form a chain, whose length {steps.flag} gives")
    of_sglang = steps or (run and run._replace(value=max(run.value - 1, 1)))
    for count in filter(None, (guesses, of_sglang)):
        choices.derive("draft_tokens", min(count.value, MAX_DRAFT_TOKENS), count)


def _set_server(choices: Choices) -> None:
    names = choices.take("further_names")
    if names and names.value:
        aliases = [*names.value, *choices.value("model_aliases", ())]
        choices.by_name["model_aliases"] = names._replace(value=aliases)

    waiting = choices.take("max_waiting")
    if waiting:
        running = choices.value("max_sequences", _USUAL_SEQUENCES) * _data_rows(choices)
        choices.derive("max_queue", waiting.value + running, waiting)

    priorities = choices.take("has_priorities")
    if priorities:
        choices.by_name.setdefault("high_priority_first", priorities)

    http_level = choices.take("http_log_level")
    if http_level and choices.by_name.setdefault("log_level", http_level).value != http_level.value:
        choices.pass_over(http_level.flag, "--log-level holds for the whole log")


def _data_rows(choices: Choices) -> int:
    """Where no flag counts the devices, a peer would have one row."""
    return max(choices.value("devices", 1) // max(choices.value("tp", 1), 1), 1)
