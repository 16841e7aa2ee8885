"""vLLM's cache as a Layout, and a request's blocks as tables. What is unknown stops the start."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.v1.kv_cache_layout import KVCacheLayout

from .. import ConfigError
from ..serving import SKIP, Layout, Part, model_facts

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

FULL = "FullAttentionManager"
# A block for each run of tokens, of which some may have been freed.
_BY_POSITION = (
    FULL,
    "ChunkedLocalAttentionManager",
    "DFlashSlidingWindowManager",
    "RSWAManager",
    "SinkFullAttentionManager",
    "SlidingWindowManager",
)
# One block for all tokens so far.
_ONE_STATE = ("CircularBufferManager", "MambaManager")


def manager(group: KVCacheGroup) -> str:
    return str(group.manager_cls.__name__)


def check(cache: KVCacheConfig) -> None:
    for group in cache.kv_cache_groups:
        if group.host_resident or manager(group) not in _BY_POSITION + _ONE_STATE:
            raise ConfigError(
                f"spinlane's KV connector cannot move a cache that {manager(group)} manages. "
                "Turn off what needs it, such as HiSparse, or run this model on one server."
            )
    if cache.kv_cache_layout and not KVCacheLayout[cache.kv_cache_layout].is_block_compact:
        raise ConfigError(
            f"spinlane's KV connector cannot move the layout {cache.kv_cache_layout}, which "
            "scatters a block. Unset VLLM_KV_CACHE_LAYOUT."
        )


def is_tied_to_its_end(cache: KVCacheConfig) -> bool:
    """Whether the cache of some tokens is of no use for fewer: a state, or a window."""
    return any(manager(group) != FULL for group in cache.transfer_groups)


def tables(cache: KVCacheConfig, blocks: Sequence[Sequence[int]], tokens: int) -> list[list[int]]:
    """The blocks of each group that hold so many tokens. `blocks` has SKIP for those to leave."""
    found: list[list[int]] = []
    for group, ids in zip(cache.kv_cache_groups, blocks, strict=True):
        if not group.enable_kv_transfer:
            found.append([])
        elif manager(group) in _ONE_STATE:
            scratch = getattr(group.manager_config.params, "num_speculative_blocks", 0)
            found.append(clip_ssm_state_blocks([id for id in ids if id != SKIP], scratch))
        else:
            found.append(list(ids[: -(-tokens // group.block_size)]))
    return found


def ids(blocks: Sequence[KVCacheBlock], *, but_cached: bool = False) -> list[int]:
    return [
        SKIP if block.is_null or (but_cached and block.block_hash is not None) else block.block_id
        for block in blocks
    ]


def layout(
    config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor], tp_rank: int
) -> tuple[Layout, dict[str, list[Part]]]:
    """This rank's layout, and the parts of each layer."""
    modules = config.compilation_config.static_forward_context
    layers = {
        name: _parts(name, index, group, tensors[name], cache.num_blocks, modules.get(name))
        for index, group in enumerate(cache.kv_cache_groups)
        if group.enable_kv_transfer
        for name in group.layer_names
    }
    parts = [part for layer in layers.values() for part in layer]
    sizes = (
        config.parallel_config.tensor_parallel_size,
        config.parallel_config.pipeline_parallel_size,
    )
    return Layout(_facts(config, cache), parts, tp_rank, *sizes), layers


def _parts(
    name: str, index: int, group: KVCacheGroup, tensor: torch.Tensor, blocks: int, module: Any
) -> list[Part]:
    spec = group.kv_cache_specs[name]
    if not spec.has_layer_views or tensor.dim() != 4 or tensor.shape[0] % blocks:
        raise ConfigError(
            f"spinlane's KV connector cannot move {name}: its {type(spec).__name__} of shape "
            f"{tuple(tensor.shape)} is not {blocks} blocks of heads. Run this model on one server."
        )
    traits = [manager(group), type(spec).__name__]
    for trait in ("dtype", "dtypes", "kv_quant_mode", "cache_dtype_str", "model_version"):
        if (value := getattr(spec, trait, None)) and value != "auto":
            traits.append(getattr(value, "name", None) or str(value))
    if manager(group) in _BY_POSITION:
        traits.append(f"block size {group.block_size}")
    # A backend may arrange a head's bytes in a way that the shape does not show.
    if hasattr(module, "get_attn_backend"):
        traits.append(module.get_attn_backend().get_name())
    parts = []
    for component, view in spec.slice_for_tp_transfer(tensor.view(torch.uint8)).items():
        # A kernel may split each block into several.
        view = view.unflatten(0, (blocks, -1)).transpose(1, 2)
        part = Part(
            name=f"{name}/{component}".rstrip("/"),
            group=index,
            address=view.data_ptr(),
            blocks=blocks,
            block_stride=view.stride(0),
            shape=tuple(view.shape[1:]),
            strides=tuple(view.stride()[1:]),
            kind=f"({', '.join(traits)})",
            allocation=view.untyped_storage().data_ptr(),
        )
        parts.append(part)
    return parts


def _facts(config: VllmConfig, cache: KVCacheConfig) -> dict[str, str]:
    model = config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    stored = config.cache_config.cache_dtype
    groups = cache.global_kv_cache_groups or cache.kv_cache_groups
    sizes = sorted({group.block_size for group in groups if manager(group) in _BY_POSITION})
    facts = {
        "the data type": dtype,
        "the KV cache's type": {"auto": dtype, "fp8": "fp8_e4m3"}.get(stored, stored),
        "the block size": ", ".join(map(str, sizes)),
        "the KV cache's layout": str(cache.kv_cache_layout),
    }
    return facts | model_facts(model.hf_text_config.to_dict(), model_folder(config))


def model_folder(config: VllmConfig) -> Path | None:
    """Where the checkpoint is that this server has loaded, if it has."""
    from huggingface_hub import try_to_load_from_cache

    model, load = config.model_config, config.load_config
    if load.load_format in ("dummy", "sharded_state"):
        return None
    if Path(model.model).is_dir():
        return Path(model.model)
    try:
        found = try_to_load_from_cache(
            model.model, "config.json", load.download_dir, model.revision
        )
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None
