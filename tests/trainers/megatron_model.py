"""A Hugging Face model as megatron-core's GPTModel, on the CPU. Megatron does all the sharding."""

import multiprocessing

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

_PADDING = 256


def pretend_the_cpu_is_a_gpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_: tensor
    moe_utils.te_general_gemm = None
    # Its writer would spawn a process for this queue, and import torch once more there.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def regrid(tensor=1, pipeline=1, virtual=None, expert=1, expert_tensor=None):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        virtual,
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=expert_tensor,
    )


def build(hf, dtype=torch.bfloat16, **settings):
    """This rank's chunks of the model: one for each virtual stage."""
    virtual = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    experts = getattr(hf, "num_experts", None)
    if experts:
        settings |= {"moe_ffn_hidden_size": hf.moe_intermediate_size}
        settings |= {"moe_router_topk": hf.num_experts_per_tok, "num_moe_experts": experts}
        settings |= {"moe_router_pre_softmax": not hf.norm_topk_prob}
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=getattr(hf, "head_dim", None),
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=hf.model_type.startswith("qwen2"),
        qk_layernorm=hf.model_type.startswith("qwen3"),
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        perform_initialization=False,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        virtual_pipeline_model_parallel_size=virtual,
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
        **settings,
    )
    layer = get_gpt_layer_local_spec(
        experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    return [
        GPTModel(
            config,
            layer,
            hf.vocab_size + -hf.vocab_size % _PADDING,
            hf.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
            vp_stage=stage,
            parallel_output=False,
        ).to(dtype)
        for stage in (range(virtual) if virtual else [None])
    ]


def fill_unsharded(model, hf, tensors):
    """`logits` shows that this is right."""

    def by_group(prefix, kind):
        parts = [tensors[f"{prefix}self_attn.{each}_proj.{kind}"] for each in "qkv"]
        groups = zip(*(part.chunk(hf.num_key_value_heads) for part in parts), strict=True)
        return torch.cat([piece for group in groups for piece in group])

    def mlp(ours, theirs):
        gate, up, down = (tensors[f"{theirs}{n}_proj.weight"] for n in ("gate", "up", "down"))
        return {f"{ours}linear_fc1.weight": torch.cat([gate, up]), f"{ours}linear_fc2.weight": down}

    def padded(name):
        return torch.nn.functional.pad(tensors[name], (0, 0, 0, -hf.vocab_size % _PADDING), value=7)

    state = {
        "embedding.word_embeddings.weight": padded("model.embed_tokens.weight"),
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
    }
    if not hf.tie_word_embeddings:
        state["output_layer.weight"] = padded("lm_head.weight")
    same = {
        "input_layernorm": "input_layernorm",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "self_attention.linear_proj": "self_attn.o_proj",
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
        "mlp.router": "mlp.gate",
    }
    for layer in range(hf.num_hidden_layers):
        ours, theirs = f"decoder.layers.{layer}.", f"model.layers.{layer}."
        for left, right in same.items():
            if f"{theirs}{right}.weight" in tensors:
                state[f"{ours}{left}.weight"] = tensors[f"{theirs}{right}.weight"]
        for kind in ("weight", "bias"):
            if f"{theirs}self_attn.q_proj.{kind}" in tensors:
                state[f"{ours}self_attention.linear_qkv.{kind}"] = by_group(theirs, kind)
        for n in range(experts := getattr(hf, "num_experts", 0)):
            state |= mlp(f"{ours}mlp.experts.local_experts.{n}.", f"{theirs}mlp.experts.{n}.")
        state |= {} if experts else mlp(f"{ours}mlp.", f"{theirs}mlp.")
    assert state.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(state, strict=False)


def logits(model, tokens):
    positions = torch.arange(tokens.shape[1])[None]
    hidden = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).triu(1).bool()
    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracker.fork = lambda *_: torch.no_grad()  # there is no dropout to seed
    with torch.no_grad():
        return model.eval()(tokens, positions, hidden)


def _by_chunk(chunks, method):
    names = ["model"] if len(chunks) == 1 else [f"model{n}" for n in range(len(chunks))]
    return {name: getattr(chunk, method)() for name, chunk in zip(names, chunks, strict=True)}


def save_distributed(chunks, folder, **common):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(_by_chunk(chunks, "sharded_state_dict") | common, str(folder))


def load_distributed(chunks, folder):
    wanted = _by_chunk(chunks, "sharded_state_dict")
    loaded = dist_checkpointing.load(wanted, str(folder))
    for name, chunk in zip(wanted, chunks, strict=True):
        chunk.load_state_dict(loaded[name])


def save_rank_file(chunks, folder, **common):
    """Named and filled as Megatron-LM's training loop does it, which megatron-core leaves out."""
    config = chunks[0].config
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if config.pipeline_model_parallel_size > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if config.expert_model_parallel_size > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    if parallel_state.get_expert_data_parallel_rank() == 0:
        (folder / name).mkdir(parents=True)
        state = _by_chunk(chunks, "state_dict_for_save_checkpoint") | common
        torch.save(state, folder / name / "model_optim_rng.pt")
