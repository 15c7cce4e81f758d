"""Train a byte-level transformer, then rank passages by their own gradient's norm."""

import argparse
import copy
import time
from functools import partial

import torch
from byte_model import DEVICE, Block, language_model, next_byte_loss, read_text, train
from torch.func import functional_call, grad, vmap

import flash_attn_func as fa

LENGTH = 64
CHUNK = 32  # passages whose gradients are held at once


def gradient_function(model):
    """A function from one passage to the flat gradient of its loss."""
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, passage):
        return next_byte_loss(partial(functional_call, model, parameters), passage[None])

    return lambda passage: torch.cat(
        [g.flatten() for g in grad(loss)(parameters, passage).values()]
    )


def norms_by_vmap(model, passages):
    gradient = gradient_function(model)
    return vmap(lambda passage: gradient(passage).norm(), chunk_size=CHUNK)(passages)


def norms_by_loop(model, passages):
    def norm(passage):
        gradients = torch.autograd.grad(next_byte_loss(model, passage[None]), model.parameters())
        return torch.cat([g.flatten() for g in gradients]).norm()

    return torch.stack([norm(passage) for passage in passages])


def error_against_reference(model, passages):
    plain = copy.deepcopy(model).double()
    for block in plain.modules():
        if isinstance(block, Block):
            block.attend = fa.reference.flash_attn_qkvpacked_func
    ours, exact = (vmap(gradient_function(m))(passages) for m in (model, plain))
    return float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).max())


def timed(function, model, passages):
    function(model, passages[:CHUNK]).cpu()  # warm up
    start = time.perf_counter()
    return function(model, passages).cpu(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--passages", type=int, default=512)
    args = parser.parse_args()
    if args.passages < 1:
        parser.error(f"--passages must be at least 1, got {args.passages}")

    torch.manual_seed(0)
    text, model = read_text(args.text, shortest=2 * LENGTH + 1), language_model()
    q = torch.empty(1, LENGTH, model[1].heads, 24, device=DEVICE)
    print(f"back end: {fa.explain(q, q, q, **model[1].options).backend} on {DEVICE}")
    train(model, text, args.steps)

    passages = text.unfold(0, LENGTH + 1, LENGTH)
    passages = passages[torch.randperm(len(passages))[: args.passages]]
    norms, mapped_time = timed(norms_by_vmap, model, passages)
    looped, loop_time = timed(norms_by_loop, model, passages)
    torch.testing.assert_close(norms, looped, rtol=1e-3, atol=0)

    order = norms.argsort(descending=True).tolist()
    for title, chosen in (("Largest", order[:5]), ("Smallest", order[::-1][:5])):
        print(f"\n{title} gradient norms:")
        for i in chosen:
            print(f"  {norms[i]:6.2f}  {bytes(passages[i].tolist()).decode(errors='replace')!r}")
    error = error_against_reference(model, passages[:8])
    print(f"\nrelative error of the gradients against the float64 reference: {error:.1e}")
    print(
        f"{len(passages)} gradients: vmap(grad) {mapped_time:.2f} s, Python loop {loop_time:.2f} s"
    )


if __name__ == "__main__":
    main()
