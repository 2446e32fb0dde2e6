"""Teaches a small model a response format from the `demonstration` column, so that RL has rewards to start from.

python examples/fit_format.py HuggingFaceTB/SmolLM2-135M-Instruct data/longrl/train.jsonl data/longrl/model
"""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpo.data.readers import read_records


def fit(model_path, rows, out, steps=30, batch_size=4, lr=1e-4):
    torch.manual_seed(0)
    tokenizer, draw = AutoTokenizer.from_pretrained(model_path), random.Random(0)
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(1, 2 * (1 - step / steps))
        for row in draw.choices(rows, k=batch_size):
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            response = [*tokenizer.encode(row["demonstration"], add_special_tokens=False), tokenizer.eos_token_id]
            logits = model(torch.tensor([prompt + response[:-1]]), logits_to_keep=len(response)).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(response))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"Fitted the format in {steps} steps, to a loss of {loss.item():.2f}.")
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "rows", "out"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    rows = [record.fields for record in read_records(options.rows)]
    fit(options.model, rows, options.out, options.steps)
