"""answer.py CHECKPOINT QUESTION: prints transformers' greedy answer, as JSON."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("/models/smollm2")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True, return_tensors="pt"
)
tokens = model.generate(**inputs, do_sample=False, max_new_tokens=24)
answer = tokens[0, inputs["input_ids"].shape[1] :]
print(json.dumps(tokenizer.decode(answer, skip_special_tokens=True)))
