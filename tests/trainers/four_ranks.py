"""Four ranks that hold the same models in many ways. Each way is published, and saved.

Arguments: the folder of models, the folder to save to, and the names of two pretended containers.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.transformer.enums import AttnBackend
from peft import PeftModel
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import weightsync
from tests.models import tensors_in
from tests.trainers import megatron_model
from tests.trainers.desk import CONTAINER_VARIABLE

MODELS, SAVED = Path(sys.argv[1]), Path(sys.argv[2])
MEGATRON_GRIDS = {
    "llama": {
        "tp2-pp2": {"tensor": 2, "pipeline": 2},
        "tp4": {"tensor": 4},  # more ranks than key heads
        "vpp2-dp2": {"pipeline": 2, "virtual": 2},
    },
    "qwen2": {"tp2-pp2": {"tensor": 2, "pipeline": 2}, "uneven-pp": {"pipeline": 2}},
    "moe": {
        "tp2-ep2": {"tensor": 2, "expert": 2},
        "tp2-ep4-etp1": {"tensor": 2, "expert": 4, "expert_tensor": 1},
        "pp2-ep2": {"pipeline": 2, "expert": 2},
    },
}


def load(family, adapted=False):
    model = AutoModelForCausalLM.from_pretrained(MODELS / family, dtype=torch.bfloat16)
    return (
        PeftModel.from_pretrained(model, MODELS / "adapter", is_trainable=True)
        if adapted
        else model
    )


def publish(family, way, model, **options):
    weightsync.publish(model, f"{family}.{way}", **options).wait(120)


def publish_both_forms(way, model, bits=""):
    publish(f"adapter{bits}", way, model, adapter="policy")
    publish(f"merged{bits}", way, model)


def folder_for(family, way, inner="", config_in=""):
    root = SAVED / f"{family}.{way}"
    (root / inner).mkdir(parents=True, exist_ok=True)
    if dist.get_rank() == 0:
        AutoConfig.from_pretrained(MODELS / family).save_pretrained(root / config_in)
    return root / inner


def sharded(model, mesh):
    for layer in [each for each in model.modules() if "DecoderLayer" in type(each).__name__]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def save_as_verl(family, way, model):
    actor = folder_for(family, way, "global_step_3/actor", "global_step_3/actor/huggingface")
    torch.save(model.state_dict(), actor / f"model_world_size_4_rank_{dist.get_rank()}.pt")
    (actor.parent.parent / "latest_checkpointed_iteration.txt").write_text("3")


def plain_and_fsdp():
    row = init_device_mesh("cpu", (4,))
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    for family in ("llama", "qwen2", "moe"):
        publish(family, "ddp", torch.nn.parallel.DistributedDataParallel(load(family)))
        for way, mesh in (("fsdp2", row), ("hsdp", hybrid)):
            publish(family, way, model := sharded(load(family), mesh))
            save_as_verl(family, f"verl-{way}", model)
        weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
        state = {"app": {"model": weights, "optim": optimizer, "step": 3}}
        dcp.save(state, checkpoint_id=folder_for(family, "dcp"))
    model = sharded(load("qwen2").float(), row)
    publish(
        "qwen2",
        "fsdp2-stream-cast",
        iter(model.state_dict().items()),
        dtype=torch.bfloat16,
        config=model.config,
    )

    model = load("llama")
    plan = {f"*.{each}_proj": ColwiseParallel() for each in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{each}_proj": RowwiseParallel() for each in ("o", "down")}
    for layer in model.model.layers:
        parallelize_module(layer, hybrid["inner"], plan)
    publish("llama", "dtensor-tp", model)
    publish("llama", "fsdp2-tp", sharded(model, hybrid["outer"]))
    dcp.save(model.state_dict(), checkpoint_id=folder_for("llama", "dcp-fsdp2-tp"))

    stage = hybrid.get_local_rank("outer")
    state = sharded(load("llama"), hybrid["inner"]).state_dict()
    own = dict([*state.items()][stage::2])
    publish("llama", "fsdp2-in-two-parts", own, part=(stage, 2), config=MODELS / "llama")
    publish_both_forms("fsdp2", sharded(load("llama", adapted=True), row))


def with_deepspeed():
    deepspeed.comm.torch.build_shm_op = lambda: None  # it would be compiled first
    deepspeed.init_distributed("gloo")
    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}

    def engine_for(model, **more):
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings | more)[0]

    zero3 = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000}}
    for family in ("llama", "qwen2", "moe"):
        publish(family, "zero3", engine_for(load(family), **zero3))
    publish_both_forms("zero3", engine_for(load("llama", adapted=True), **zero3), 16)
    for family in ("llama", "qwen2", "uneven"):
        engine = engine_for(load(family), tensor_parallel={"autotp_size": 2})
        publish(family, "autotp", engine)
        state = {name: each.clone() for name, each in engine.module.state_dict().items()}
        save_file(
            state, folder_for(family, "autotp") / f"rank_{dist.get_rank():02}_model.safetensors"
        )


def with_megatron():
    megatron_model.pretend_the_cpu_is_a_gpu()
    for family, grids in MEGATRON_GRIDS.items():
        config = AutoConfig.from_pretrained(MODELS / family)
        megatron_model.regrid()
        (whole,) = megatron_model.build(config, torch.float32)
        megatron_model.fill_unsharded(whole, config, tensors_in(MODELS / family))
        tokens = torch.arange(5, 37)[None]
        truth = AutoModelForCausalLM.from_pretrained(MODELS / family, dtype=torch.float32)(tokens)
        ours = megatron_model.logits(whole, tokens)[..., : config.vocab_size]
        torch.testing.assert_close(ours, truth.logits, atol=1e-3, rtol=0)
        megatron_model.save_distributed(
            [whole.bfloat16()], first := folder_for(family, "mcore-dist")
        )
        for way, grid in grids.items():
            megatron_model.regrid(**grid)
            uneven = {"num_layers_in_first_pipeline_stage": 1} if "uneven" in way else {}
            chunks = megatron_model.build(config, **uneven)
            megatron_model.load_distributed(chunks, first)
            publish(family, f"mcore-{way}", chunks, config=config)
            settings = {k: v for k, v in vars(chunks[0].config).items() if k.endswith("_size")}
            args = argparse.Namespace(
                **settings,
                params_dtype=torch.bfloat16,
                attention_backend=AttnBackend.auto,
                exit_signal=signal.SIGTERM,
            )
            folder = folder_for(family, f"mcore-ranks-{way}", "iter_0000007")
            rng = [
                {"np_rng_state": np.random.get_state(), "torch_rng_state": torch.get_rng_state()}
            ]
            megatron_model.save_rank_file(chunks, folder, args=args, rng_state=rng, iteration=7)
            (folder.parent / "latest_checkpointed_iteration.txt").write_text("7")
        megatron_model.save_distributed(chunks, folder_for(family, f"mcore-dist-{way}"), args=args)


def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_SIZE="4")
    os.environ[CONTAINER_VARIABLE] = sys.argv[3 + rank // 2]
    dist.init_process_group("gloo", init_method=f"file://{SAVED}/.store", rank=rank, world_size=4)
    plain_and_fsdp()
    with_deepspeed()
    with_megatron()
    dist.barrier()


if __name__ == "__main__":
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODELS / "moe"))  # imports, once
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank,)) for rank in range(4)]
    for each in ranks:
        each.start()
    while running := [each for each in ranks if each.exitcode is None]:
        multiprocessing.connection.wait([each.sentinel for each in running], 1)
        for each in running if any(each.exitcode for each in ranks) else []:
            each.kill()
    sys.exit(any(each.exitcode for each in ranks))
