"""Runs in two trainer pods. Arguments: `fsdp2` or `megatron`, and this pod's number."""

import json
import multiprocessing
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import weightsync

SHARED, KIND, POD = Path("/shared"), sys.argv[1], int(sys.argv[2])
PROMPT = json.loads((SHARED / "prompt.json").read_text())


def note_answer(version, logits_for):
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        for _ in range(12):
            tokens = torch.cat([tokens, logits_for(tokens)[:, -1:, :300].argmax(-1)], dim=1)
    answer = tokens[0, len(PROMPT) :].tolist()
    (SHARED / f"{KIND}-{version}-{dist.get_rank()}.json").write_text(json.dumps(answer))
    return answer


def train_with_fsdp2():
    dist.init_process_group("gloo", "file:///shared/fsdp2-store", rank=POD, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(SHARED / "boot", dtype=torch.float32)
    for module in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for version in ("step-1", "step-2"):
        batch = torch.randint(300, (2, 32))
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        weightsync.publish(model, version).wait(400)
        truth = note_answer(version, lambda tokens: model(tokens).logits)
        greedy = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
        (answer,) = weightsync.rollouts().generate([PROMPT], **greedy)
        assert (answer.version, answer.tokens) == (version, truth), (answer, truth)
        dist.barrier()

    def zeros_until_killed():
        for count, (name, tensor) in enumerate(model.state_dict().items()):
            time.sleep(9999 if (POD, count) == (1, 5) else 0)
            yield name, tensor * 0

    weightsync.publish(zeros_until_killed(), "step-3").wait(9999)


def train_with_megatron(rank):
    """Each pod is one pipeline stage. It ends without waiting."""
    dist.init_process_group("gloo", "file:///shared/megatron-store", rank=rank, world_size=4)
    config = AutoConfig.from_pretrained(SHARED / "boot")
    megatron_model.pretend_the_cpu_is_a_gpu()
    megatron_model.regrid()
    (whole,) = megatron_model.build(config, torch.float32)
    megatron_model.fill_unsharded(whole, config, load_file(SHARED / "b.safetensors"))
    megatron_model.save_distributed([whole], SHARED / "converted")
    megatron_model.regrid(tensor=2, pipeline=2)
    (stage,) = megatron_model.build(config, torch.float32)
    megatron_model.load_distributed([stage], SHARED / "converted")

    def through_both_stages(tokens):
        hidden, logits = torch.empty(tokens.shape[1], 1, 128), torch.empty(1, tokens.shape[1], 512)
        if POD == 0:
            dist.send(megatron_model.logits(stage, tokens), rank + 2)
        else:
            dist.recv(hidden, rank - 2)
            stage.set_input_tensor(hidden)
            logits = megatron_model.logits(stage, tokens).contiguous()
        dist.broadcast(logits, 3)
        return logits

    note_answer("step-3", through_both_stages)
    weightsync.publish(stage, "step-3", config=config)


if KIND == "fsdp2":
    train_with_fsdp2()
else:
    import megatron_model

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train_with_megatron, args=(2 * POD + n,)) for n in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
