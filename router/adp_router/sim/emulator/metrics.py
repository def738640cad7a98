"""The part of vLLM's Prometheus page that tells of load and cache."""

from adp_router.sim.emulator.engine import Engine
from adp_router.sim.emulator.transfers import EXPIRED, FAILED, READS, Connector


def metrics_page(engine: Engine, connector: Connector | None, model: str, only_rank: int | None) -> str:
    spec = engine.replica.spec
    model = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    samples: dict[str, list[str]] = {}
    for rank, state in enumerate(engine.ranks):
        if only_rank not in (None, rank):
            continue
        load = engine.replica.load(rank)
        values = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            "kv_cache_usage_perc": load.kv_usage,
            "prefix_cache_queries_total": state.prompt_tokens,
            "prefix_cache_hits_total": state.cached_tokens,
            "num_preemptions_total": engine.replica.preemptions(rank),
            "prompt_tokens_total": state.prompt_tokens,
            "prompt_tokens_cached_total": state.cached_tokens,
            "generation_tokens_total": state.generated_tokens,
        }
        if connector is not None:
            values["kv_cache_usage_perc"] = min(load.kv_usage + connector.held_blocks(rank) / spec.cache_blocks, 1)
            values |= {f"nixl_{name}": connector.counts[rank, name] for name in (READS, FAILED, EXPIRED)}
        for name, value in values.items():
            samples.setdefault(name, []).append(f'{{engine="{rank}",model_name="{model}"}} {float(value)}')
        config = {
            "block_size": spec.block_size,
            "enable_prefix_caching": True,
            "engine": rank,
            "kv_cache_size_tokens": spec.cache_blocks * spec.block_size,
            "num_gpu_blocks": spec.cache_blocks * spec.ranks,  # vLLM shows the sum over the ranks here
        }
        labels = ",".join(f'{label}="{value}"' for label, value in config.items())
        samples.setdefault("cache_config_info", []).append(f"{{{labels}}} 1.0")
    lines = []
    for name, series in samples.items():
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith(('_total', '_count')) else 'gauge'}")
        lines += [f"vllm:{name}{sample}" for sample in series]
    return "\n".join(lines) + "\n"
