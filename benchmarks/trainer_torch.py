"""Trains transformers' Llama in PyTorch on random tokens, and prints its tokens per second. `trainer_gpu` runs it.

Like the trainer, it keeps float32 weights, computes in bfloat16, accumulates gradients, clips them and uses AdamW.
Unlike the trainer, it reads no data and masks nothing between documents.
"""

import argparse
import json
import statistics
import time

import torch
import transformers

WARM_UP_STEPS = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=json.loads, help="the arguments of LlamaConfig, as JSON")
    for name in ("batch", "context", "microbatch", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    with torch.device("cuda"):
        config = transformers.LlamaConfig(**options.model, use_cache=False, attn_implementation="sdpa")
        model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model) if options.compile else model

    seconds = []
    for _ in range(options.steps):
        started = time.perf_counter()
        parts = torch.randint(config.vocab_size, (options.batch, options.context), device="cuda")
        for part in parts.split(options.microbatch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(input_ids=part, labels=part).loss
            (loss * len(part) / options.batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    result = {
        "parameters": model.num_parameters(),
        "tokens_per_second": options.batch * options.context / statistics.median(seconds[WARM_UP_STEPS:]),
        "first_step_seconds": seconds[0],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
