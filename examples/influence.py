"""Which training passages would most change what SmolLM2 says after a prompt?

A gradient step on a passage lowers the loss of the completion in proportion to the inner product
of their gradients. This ranks passages by the cosine of the two, over the attention weights. The
passages' gradients come from vmap(grad) on padded batches, once with our attention and once with
eager attention, each in a process of its own so that their peak memory can be compared.

    python examples/influence.py
    python examples/influence.py --passages notes.txt --prompt "Bees talk by" --completion " dance"

The saving grows with length. On an x86-64 CPU in float32 with torch 2.13, the whole process peaks
at 2626 MiB against eager attention's 2757 on the built-in passages, and at 5369 MiB against 9055 on
this passage of 1024 tokens:

    cat LICENSE LICENSE LICENSE LICENSE | tr '\\n' ' ' > long.txt
    python examples/influence.py --passages long.txt
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, vmap
from tqdm import tqdm

PASSAGES = [
    "The sea rises and falls twice a day because the Moon's gravity pulls on the oceans. The pull "
    "is strongest on the near side of the Earth and weakest on the far side, so the water gathers "
    "in two bulges, and each coast passes through both as the planet turns.",
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading "
    "builds a web of gluten that traps the gas, and the heat of the oven sets it in place.",
    "Spring tides come at new and full moon, when the Sun and the Moon pull along one line. A week "
    "later they pull at right angles, and the tides are at their weakest.",
    "A hash table turns each key into an index of an array. When two keys land on the same index, "
    "it keeps a short list there or probes for the next free slot. Look-ups stay fast as long as "
    "the table grows before it fills, which is why most tables double in size at a fixed load.",
    "The violin has four strings tuned in fifths. Its bow is strung with horsehair, and rosin "
    "helps the hair to grip.",
    "Gravity keeps the planets in orbit around the Sun. The closer a planet is, the stronger the "
    "pull and the faster it must travel, so a year on Mercury lasts only eighty-eight days.",
    "Roman roads were built in layers of stone and gravel, with a curved top that shed the rain. "
    "Soldiers laid most of them, and traders followed.",
    "A honeybee that has found flowers returns to the hive and dances. The angle of the dance "
    "gives the direction, and its length the distance.",
    "Most ocean waves are raised by the wind. The longer it blows, and the wider the stretch of "
    "open water, the taller they grow. They break when the sea becomes too shallow to carry them.",
    "Compound interest is paid on earlier interest as well as on the original sum. At seven "
    "percent a year, savings double in about a decade.",
    "In chess the knight is the only piece that can jump over others. It is strongest in the "
    "centre, where it reaches eight squares, and weakest in a corner, where it reaches two.",
    "Leaves turn yellow in autumn when the tree withdraws their green chlorophyll, uncovering "
    "pigments that were there all summer.",
]
IMPLEMENTATIONS = ("func_attention", "eager")


def influences(implementation, passages, options):
    """Each passage's score, the seconds that they took, and the process's peak bytes."""
    # These take seconds to import, and the parent process needs neither.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from flash_attn_func.integrations.transformers import register

    register()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=implementation
    ).requires_grad_(False)
    weights = {name: weight for name, weight in model.named_parameters() if "self_attn" in name}

    def loss(weights, tokens, is_real, is_target):
        inputs = {"input_ids": tokens[None], "attention_mask": is_real[None]}
        logits = functional_call(model, weights, (), inputs).logits[0]
        losses = F.cross_entropy(logits[:-1], tokens[1:], reduction="none")
        return (losses * is_target[1:]).sum()

    prompt, completion = tokenizer([options.prompt, options.completion]).input_ids
    tokens = torch.tensor(prompt + completion)
    is_completion = torch.arange(len(tokens)) >= len(prompt)
    query = grad(loss)(weights, tokens, torch.ones_like(tokens), is_completion)

    def cosine(tokens, is_real):
        gradient = grad(loss)(weights, tokens, is_real, is_real)
        lengths = (dot(gradient, gradient) * dot(query, query)).sqrt()
        return dot(gradient, query) / lengths.clamp_min(1e-30)  # one token has no gradient

    scores, start = [], time.perf_counter()
    with tqdm(total=len(passages), desc=f"{implementation:>14}", unit="passage") as progress:
        for first in range(0, len(passages), options.batch_size):
            texts = passages[first : first + options.batch_size]
            batch = tokenizer(
                texts,
                padding=True,
                truncation=True,
                max_length=options.max_length,
                return_tensors="pt",
            )
            scores += vmap(cosine)(batch.input_ids, batch.attention_mask).tolist()
            progress.update(len(texts))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return scores, time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)


def dot(first, second):
    return sum((first[name] * second[name]).sum() for name in first)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The tides of the ocean are caused by")
    parser.add_argument("--completion", default=" the gravity of the Moon.")
    parser.add_argument("--passages", type=Path, help="a text file, with blank lines between them")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=1024, help="tokens kept of a passage")
    options = parser.parse_args()
    if not options.prompt or not options.completion:
        parser.error("--prompt and --completion must not be empty")
    if options.batch_size < 1 or options.max_length < 2:
        parser.error("--batch-size must be at least 1, and --max-length at least 2")
    if options.passages is None:
        return options, PASSAGES
    if not options.passages.is_file():
        parser.error(f"--passages must be a file, got {options.passages}")
    paragraphs = options.passages.read_text(encoding="utf-8").split("\n\n")
    passages = [" ".join(text.split()) for text in paragraphs if text.strip()]
    if not passages:
        parser.error(f"{options.passages} holds no text")
    return options, passages


def main():
    options, passages = parse_options()
    results = {}
    for implementation in IMPLEMENTATIONS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            future = pool.submit(influences, implementation, passages, options)
            results[implementation] = future.result()

    ours, eager = (results[implementation][0] for implementation in IMPLEMENTATIONS)
    print(f"\nInfluence on {options.prompt!r} -> {options.completion!r}\n")
    print(f"{'ours':>8}{'eager':>9}  passage")
    for score, check, text in sorted(zip(ours, eager, passages, strict=True), reverse=True):
        print(f"{score:+8.4f}{check:+9.4f}  {text[:70]}{'...' * (len(text) > 70)}")
    print(f"\n{'attention':<16}{'time':>8}{'peak memory':>14}")
    for implementation, (_, seconds, peak) in results.items():
        print(f"{implementation:<16}{seconds:>6.1f} s{peak / 2**20:>10.0f} MiB")


if __name__ == "__main__":
    main()
