"""Fine-tunes SmolLM2-135M-Instruct with LoRA on generated chats, and times `evaluate` on a quant of it. Its
counts are checked against writing every reply."""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from harness import GGUFSMITH, heading, machine, row, timed

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Turn each request into an order."
ITEMS = "lamps", "chairs", "kettles", "pillows", "ladders", "mirrors", "baskets", "clocks"
CITIES = "Oslo", "Lima", "Accra", "Hanoi", "Porto", "Quito", "Turin", "Perth"
NUMBERS = "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"
REQUESTS = "Send {} {} to {}.", "We need {} more {} in {}, please.", "Could {} {} go to our shop in {}?"


def chats(count, seed):
    pick = random.Random(seed)
    for _ in range(count):
        number, item, city = pick.randrange(len(NUMBERS)), pick.choice(ITEMS), pick.choice(CITIES)
        yield [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": pick.choice(REQUESTS).format(NUMBERS[number], item, city)},
            {"role": "assistant", "content": f"{item[:-1].upper()} x{number + 2} -> {city}"},
        ]


def train(folder, steps):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for chat in chats(steps, 0):
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        start = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def main(work, steps, count):
    work.mkdir(parents=True, exist_ok=True)
    adapter, file, path, held_out = (
        work / "orders",
        work / "orders.gguf",
        work / "chats.jsonl",
        [*chats(count, 1)],
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in held_out))
    if not adapter.exists():
        train(adapter, steps)
    timed(
        *GGUFSMITH,
        "quantize",
        adapter,
        "-o",
        file,
        "-t",
        "Q4_0",
        "--calibration",
        "none",
        "--no-validate",
        "--force",
    )
    written = [
        timed(*GGUFSMITH, "generate", model, "-f", path, "-n", 256, "--json") for model in (file, adapter)
    ]
    ours, theirs = ([each["text"].strip() for each in run.json()["sequences"]] for run in written)
    expected = [chat[-1]["content"] for chat in held_out]
    counts = [sum(map(str.__eq__, *pair)) for pair in ((ours, expected), (theirs, expected), (ours, theirs))]

    arguments = file, "-f", path, "--reference", adapter, "--json"
    with tempfile.TemporaryDirectory() as cache:
        evaluated = timed(*GGUFSMITH, "evaluate", *arguments, env=os.environ | {"GGUFSMITH_CACHE": cache})
    heading(
        f"{count} chats, on {machine()}", "command", "as expected", "the original's", "identical", "seconds"
    )
    row(
        "`evaluate`",
        *map(evaluated.json().get, ("expected", "reference_expected", "identical")),
        f"{evaluated.seconds:.1f}",
    )
    row("`generate`, with both", *counts, f"{sum(run.seconds for run in written):.1f}")
    row("`perplexity`", "", "", "", f"{timed(*GGUFSMITH, 'perplexity', *arguments).seconds:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--chats", type=int, default=100)
    main(*vars(parser.parse_args()).values())
