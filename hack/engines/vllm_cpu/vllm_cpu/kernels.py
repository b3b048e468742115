"""Torch versions of the CPU kernels that a decoder needs.

There is no sliding window, ALiBi, logit bias or speculation.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def _requests(rows, query_starts):
    """Yields each request's place in the batch, its row in the state, and its span of tokens."""
    starts = query_starts.tolist()
    for place, row in enumerate(rows.tolist()):
        yield place, row, starts[place], starts[place + 1]


def prepare_prefill_inputs_cpu(ids, following, rows, query_starts, tokens, prefill_len, computed):
    for _, row, start, end in _requests(rows, query_starts):
        done = int(computed[row])
        if done < prefill_len[row]:
            reached = done + end - start
            ids[start:end] = tokens[row, done:reached]
            following[0, row] = tokens[row, reached] if reached < prefill_len[row] else 0


def prepare_pos_seq_lens_cpu(rows, query_starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for place, row, start, end in _requests(rows, query_starts):
        done = int(computed[row])
        seq_lens[place] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(
    ids, rows, last, query_starts, seq_lens, prefill_len, draft, offsets, logits, new_tokens
):
    assert logits == len(rows), "speculation is not supported"
    for place, row, _, end in _requests(rows, query_starts):
        if seq_lens[place] > prefill_len[row]:
            ids[end - 1] = int(last[row])
    return query_starts[1 : logits + 1].long() - 1


def post_update_cpu(
    rows, computed, last, counts, sampled, num_sampled, num_rejected, query_starts, tokens, total
):
    for place, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[place, : int(num_sampled[place])].tolist():
            last[row] = token
            tokens[row, int(total[row])] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        queried = 0 if query_starts is None else query_starts[place + 1] - query_starts[place]
        computed[row] += queried - num_rejected[place]


def gather_block_table_cpu(source, out, rows, num_blocks, num_rows):
    for place, row in enumerate(rows.tolist()):
        out[place, : num_blocks[row]] = source[row, : num_blocks[row]]


def compute_slot_mapping_cpu(table, slots, rows, query_starts, positions, block, enabled, pad):
    slots.fill_(pad)
    if enabled:
        for _, row, start, end in _requests(rows, query_starts):
            span = positions[start:end]
            slots[start:end] = table[row, span // block].long() * block + span % block


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, scale, is_drafting, fp64):
    chosen = logits.argmax(-1)
    for place, row in enumerate(rows.tolist()):
        if temperature := float(temperatures[row]):
            seed = hash((int(seeds[row]), int(positions[place]))) % 2**63
            odds = (logits[place].float() / (temperature if scale else 1)).softmax(-1)
            chosen[place] = torch.multinomial(
                odds, 1, generator=torch.Generator().manual_seed(seed)
            )
    return chosen


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    kept = (slots >= 0).nonzero()[:, 0]
    slots, block = slots[kept], key_cache.shape[2]
    key_cache[slots // block, :, slots % block] = key[kept]
    value_cache[slots // block, :, slots % block] = value[kept]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest
):
    assert rest["causal"]
    assert (rest["alibi_slopes"], rest["sliding_window"]) == (None, -1)
    assert not rest["softcap"]
    starts = query_start_loc.tolist()
    for place, length in enumerate(seq_lens.tolist()):
        start, end = starts[place], starts[place + 1]
        blocks = block_table[place, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _mixture_of_experts(out, tokens, w13, w2, w13_bias, w2_bias, odds, chosen, weighted, act, isa):
    assert (w13_bias, w2_bias, weighted, act) == (None, None, False, "silu")
    mixed = torch.zeros_like(tokens)
    for expert in chosen.unique().tolist():
        rows, slots = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (tokens[rows] @ w13[expert].T).chunk(2, dim=-1)
        mixed.index_add_(0, rows, (silu(gate) * up) @ w2[expert].T * odds[rows, slots, None])
    out.copy_(mixed)


def install() -> None:
    from vllm import _cpu_ops

    for name, kernel in globals().items():
        if name.endswith("_cpu") or name.startswith("cpu_att"):
            setattr(_cpu_ops, name, kernel)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = _mixture_of_experts
