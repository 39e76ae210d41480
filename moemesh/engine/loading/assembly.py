"""The last stages, which put the engine's parts together around a loaded model."""

from moemesh.convert.template import Template
from moemesh.engine.core import EngineCore
from moemesh.engine.engine import Engine
from moemesh.engine.hosts.cluster import Cluster
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.loading.engine_config import EngineConfig
from moemesh.engine.loading.weights import LoadedWeights
from moemesh.engine.loop.draft_runner import make_draft_runner
from moemesh.engine.loop.expert_load import ExpertLoad
from moemesh.engine.loop.host_store import HostStore
from moemesh.engine.loop.model_runner import ModelRunner
from moemesh.engine.loop.worker import Worker
from moemesh.engine.operations.modules import Saver
from moemesh.engine.operations.rebalancer import RebalancePolicy, Rebalancer
from moemesh.engine.planning.expert_placement import PlacementPlanner
from moemesh.engine.requests.admission import Admission
from moemesh.engine.requests.prompts import PromptEncoder
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.programs import Programs
from moemesh.model.families import model_type_of


def make_runner(config: EngineConfig, loaded: LoadedWeights, cluster: Cluster) -> ModelRunner:
    """Makes the part that every process has: the step's programs, the weights and the cache."""
    decoder = config.decoder
    sizes = config.sizes
    drafter = None if loaded.drafter is None else loaded.drafter.module
    programs = Programs(
        decoder, config.devices.mesh, sizes.capacity, config.text.sampled_vocab, sizes.lora_rank, drafter
    )
    compiler = Compiler(programs, config.args.progress)
    weights = LiveWeights(
        decoder, loaded.bindings, config.placement, compiler, cluster, config.source.access, loaded.drafter
    )
    host_store = None if sizes.host_cache is None else HostStore(sizes.host_cache.sizes, compiler, cluster)
    most_guesses = config.args.most_draft_tokens
    draft_runner = make_draft_runner(weights, compiler, sizes, most_guesses)
    return ModelRunner(weights, compiler, sizes, draft_runner, host_store=host_store, speculates=most_guesses > 0)


def start_engine(config: EngineConfig, loaded: LoadedWeights, runner: ModelRunner, cluster: Cluster) -> Engine:
    """Makes the parts that only process 0 has, and starts the engine's thread."""
    source = config.source
    template = Template(source.files, loaded.checkpoint, config.text.description) if cluster.is_alone else None
    _, experts = config.decoder.moe_shape
    expert_load = ExpertLoad(config.placement, experts, config.devices.shape.devices)
    worker = Worker(runner, _make_scheduler(config), expert_load)
    cluster.on_loss = worker.stop_with_error

    core = EngineCore(
        config.decoder,
        worker,
        _make_admission(config, runner.weights),
        _make_rebalancer(config, worker),
        Saver(template, config.args.progress, runner.weights.lend_head),
        name=source.files.name,
        tokenizer_name=(source.tokenizer_files or source.files).name,
        description=config.text.description,
        model_type=model_type_of(source.config),
        expert_bytes_read=loaded.expert_bytes_read,
    )
    return Engine(core)


def _make_scheduler(config: EngineConfig) -> Scheduler[Request]:
    sizes = config.sizes
    scheduler = Scheduler[Request](
        rows=config.devices.shape.rows,
        pages=sizes.capacity.pages,
        page_size=sizes.capacity.page_size,
        request_slots=sizes.sequences,
        saved_states=sizes.capacity.request_slots - sizes.sequences,
        step_tokens=sizes.step_tokens,
        window=config.decoder.window,
        window_pages=sizes.capacity.window_pages or 0,
    )
    for row in scheduler.rows:
        row.runs.entries = sizes.entries
    return scheduler


def _make_admission(config: EngineConfig, weights: LiveWeights) -> Admission:
    decoder = config.decoder
    generation = config.text.generation
    return Admission(
        prompts=PromptEncoder(config.text.processor, decoder.vocab_size, config.sizes.capacity.context),
        default_options=generation.options | {"speculate": config.args.most_draft_tokens},
        eos_token_ids=generation.eos_token_ids,
        refusal=generation.refusal,
        sampled_vocab_size=config.text.sampled_vocab,
        shares_prefixes=config.args.prefix_cache,
        has_experts=decoder.moe is not None,
        guesses_ngrams=config.args.speculation == "ngram",
        adapters=lambda: weights.adapter_pool.adapters,
    )


def _make_rebalancer(config: EngineConfig, worker: Worker) -> Rebalancer:
    args = config.args
    policy = RebalancePolicy(
        is_automatic=args.enable_eplb,
        every_steps=args.eplb_rebalance_num_iterations,
        layers_per_step=args.eplb_rebalance_layers_per_chunk,
        good_enough=args.eplb_min_rebalancing_utilization_threshold,
        bytes_per_step=args.eplb_rebalance_bytes_per_step,
    )
    planner = PlacementPlanner.of(config.decoder, config.devices.mesh)
    return Rebalancer(worker, policy, planner)
