"""The top Hessian eigenvalues of a language-model loss, by Lanczos iteration on jvp(grad)."""

import argparse
from functools import partial

import torch
from byte_model import language_model, next_byte_loss, random_passages, read_text, train
from matplotlib.figure import Figure
from torch.func import functional_call, grad, jvp
from tqdm import trange


def hessian_product(model, passages):
    """A function from a flat vector to its product with the Hessian, and that vector's size."""
    shapes = {name: p.shape for name, p in model.named_parameters()}
    point = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def loss(flat):
        parts = flat.split([shape.numel() for shape in shapes.values()])
        parameters = {
            name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)
        }
        return next_byte_loss(partial(functional_call, model, parameters), passages)

    return lambda vector: jvp(grad(loss), (point,), (vector,))[1], len(point)


def lanczos(product, start, iterations):
    """The eigenvalue estimates after each iteration, largest first."""
    basis, images, estimates = [start / start.norm()], [], []
    for _ in trange(iterations, desc="Lanczos"):
        images.append(product(basis[-1]))
        vectors, residual = torch.stack(basis), images[-1]
        estimates.append(torch.linalg.eigvalsh(vectors @ torch.stack(images).T).flip(0).cpu())
        for _ in range(2):  # once is not orthogonal enough in float32
            residual = residual - (vectors @ residual) @ vectors
        basis.append(residual / residual.norm())
    return estimates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    parser.add_argument("--length", type=int, default=2048, help="tokens in the measured loss")
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--plot", default="hessian_spectrum.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    text, model = read_text(args.text, shortest=max(args.length, 128) + 1), language_model()
    train(model, text, args.steps)
    product, size = hessian_product(model, random_passages(text, 1, args.length))
    estimates = lanczos(product, torch.randn(size, device=text.device), args.iterations)
    print("top eigenvalues:", ", ".join(f"{value:.2f}" for value in estimates[-1][:5]))

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for rank in range(min(5, args.iterations)):
        values = [estimate[rank] for estimate in estimates[rank:]]
        axes.plot(range(rank + 1, args.iterations + 1), values, label=f"eigenvalue {rank + 1}")
    axes.set(xlabel="Hessian-vector products", ylabel="estimate", title=f"{args.length} tokens")
    axes.legend()
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
