"""Fine-tunes distilgpt2 on the lines of a text file, with length buckets and accumulation."""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from abreast import LengthBuckets, PadCollator, RandomAccessDataset, Trainer, TrainingConfig, evaluate, fit


def loss_fn(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss  # A mean over the tokens that are not padding, and weighed as one.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--out", type=Path, default=Path("outputs/language_model"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    lines = [line for line in arguments.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    texts = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(lines, truncation=True, max_length=127)["input_ids"]]
    train, valid = RandomAccessDataset(
        [{"input_ids": ids, "labels": ids} for ids in texts],
        batch_size=8,
        batch_sampler=LengthBuckets([len(ids) for ids in texts]),
        collate_fn=PadCollator(tokenizer.eos_token_id, mask=True),
        seed=0,
    ).split(0.9, 0.1)

    with ThreadPoolExecutor() as pool:
        optimizer = torch.optim.AdamW(model.parameters(), arguments.rate)
        trainer = Trainer(model, optimizer, loss_fn, TrainingConfig(executor=pool, clip_norm=1.0))
        print(f"perplexity before: {math.exp(evaluate(trainer, valid)['loss']):.2f}")
        history = fit(trainer, train, valid, epochs=arguments.epochs, accumulate=4, checkpoint=arguments.out, keep=1)

    model.save_pretrained(arguments.out / "model")
    tokenizer.save_pretrained(arguments.out / "model")
    print(f"perplexity after: {math.exp(history[-1]['valid_loss']):.2f}")


if __name__ == "__main__":
    main()
