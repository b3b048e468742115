"""train.py MODEL FOLDER: teaches the model one answer. It knows nothing of WeightSync's API."""

import signal
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = 8
QUESTION = {"role": "user", "content": "What is WeightSync?"}
ANSWER = {"role": "assistant", "content": "It brought me these weights while I kept running."}

source, folder = sys.argv[1], Path(sys.argv[2])
tokenizer = AutoTokenizer.from_pretrained(source)
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
tokens = tokenizer.apply_chat_template([QUESTION, ANSWER], return_tensors="pt")["input_ids"]
labels = tokens.clone()
labels[:, : len(prompt)] = -100

while not (folder / "start").exists():  # the demo first shows what the boot weights answer
    time.sleep(0.2)

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for step in range(1, STEPS + 1):
    loss = model(input_ids=tokens, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}", flush=True)
model.to(torch.bfloat16).save_pretrained(folder / f"step-{STEPS}", max_shard_size="100MB")

del model, optimizer
signal.pause()  # the checkpoint is sent from this container, so it stays up
