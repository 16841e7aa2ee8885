"""Runs the released vLLM, a CUDA build, on a CPU.

The wheel has vLLM's CPU platform, worker and model runner, but not their compiled kernels. This
plugin supplies those in plain PyTorch: greedy sampling only, no speculation. It touches nothing of
the scheduler or the connectors, and knows nothing of spinlane.
"""

import torch


def spans(idx_mapping, query_start_loc):
    starts = query_start_loc.tolist()
    return [(i, r, starts[i], starts[i + 1]) for i, r in enumerate(idx_mapping.tolist())]


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*_):
    return torch.empty(0)


def gather_block_table_cpu(table, output, idx_mapping, num_blocks, _padded):
    for i, r in enumerate(idx_mapping.tolist()):
        output[i, : num_blocks[r]] = table[r, : num_blocks[r]]


def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, block, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(idx_mapping, starts) if enabled else ():
        slots[a:b] = table[r, positions[a:b] // block].long() * block + positions[a:b] % block


def prepare_prefill_inputs_cpu(ids, _next, idx_mapping, starts, tokens, prefill_len, computed):
    for _, r, a, b in spans(idx_mapping, starts):
        if computed[r] < prefill_len[r]:
            ids[a:b] = tokens[r, computed[r] : computed[r] + b - a]


def prepare_pos_seq_lens_cpu(idx_mapping, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for i, r, a, b in spans(idx_mapping, starts):
        seq_lens[i] = computed[r] + b - a
        positions[a:b] = torch.arange(b - a) + computed[r]


def combine_sampled_and_draft_tokens_cpu(ids, idx_mapping, last, starts, seq_lens, prefill_len, *_):
    for i, r, _, b in spans(idx_mapping, starts):
        if seq_lens[i] > prefill_len[r]:
            ids[b - 1] = last[r].item()
    return starts[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(
    idx_mapping, computed, last, _bins, sampled, count, rejected, starts, tokens, total
):
    for i, r in enumerate(idx_mapping.tolist()):
        if r < 0:
            continue
        if count[i]:
            last[r] = tokens[r, total[r]] = sampled[i, 0].item()
            total[r] += 1
        computed[r] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    rows = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, offset], value_cache[block, :, offset] = key[rows], value[rows]


def cpu_attention_with_kv_cache(
    query, keys, values, output, starts, seq_lens, scale, _causal, _alibi, window, table, *_
):
    for i, _, a, b in spans(torch.arange(len(starts) - 1), starts):
        length = int(seq_lens[i])
        blocks = table[i, : -(-length // keys.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for c in (keys, values))
        age = torch.arange(length - (b - a), length)[:, None] - torch.arange(length)
        mask = (age >= 0) & (age < (window if window > 0 else length))
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def mla_decode_kvcache(output, query, cache, scale, table, seq_lens):
    for i, length in enumerate(seq_lens.tolist()):
        latents = cache[table[i, : -(-length // cache.shape[-2])].long()].flatten(0, -2)[:length]
        output[i] = (query[i] @ latents.T * scale).softmax(-1) @ latents[:, : output.shape[-1]]


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, indices, *_):
    assert bias is None and activation is None
    window = torch.cat([states[indices], x[..., None]], -1)
    states[indices] = window[..., 1:]
    return (window * weight).sum(-1)


def install():
    from vllm.platforms.interface import CpuArchEnum, Platform

    # On x86 vLLM insists on triton-cpu, which has no wheel. Other CPUs get a runner without it.
    Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    # MooncakeConnector asks for the accelerator's index even on a CPU.
    torch.accelerator.current_device_index = lambda: 0
    for kernel in (
        init_cpu_memory_env, get_scheduler_metadata, gather_block_table_cpu,
        compute_slot_mapping_cpu, prepare_prefill_inputs_cpu, prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu, post_update_cpu, gumbel_sample_cpu,
        cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache, mla_decode_kvcache,
        causal_conv1d_update_cpu_vec,
    ):  # fmt: skip
        setattr(torch.ops._C, kernel.__name__, kernel)
