"""Runs under a Python that has torch and transformers, which the project's own does not need.

logits MODEL CHAT.json OUT.npz   the conversation's tokens, and the model's float32 logits for them
random CONFIG.json FOLDER        saves a random model in several shards
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# On several threads, a process's first cosine can be off by 1e-4: https://github.com/pytorch/pytorch/issues/188792
torch.set_num_threads(1)

command, *arguments = sys.argv[1:]
if command == "logits":
    name, chat, out = arguments
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    tokens = AutoTokenizer.from_pretrained(name).apply_chat_template(json.loads(Path(chat).read_text()))["input_ids"]
    with torch.no_grad():
        np.savez(out, tokens=tokens, logits=model(torch.tensor([tokens])).logits[0].numpy())
else:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(Path(arguments[0]).read_text())))
    model.save_pretrained(arguments[1], max_shard_size="100KB")
