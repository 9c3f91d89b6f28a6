"""Training real models: gradients and losses beside float64 PyTorch, and the saved files.

A rectifier's input that lies within rounding of zero can fall on the other side in float32, and
one such element can move a gradient past the bound. So the table also gives the error against an
oracle that takes jitnet's side at each. The exit status goes by the plain comparison.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import jitnet as jn
from bench import harness
from bench.oracle import RECTIFIERS, Oracle

MODELS = ("resnet18", "unet", "minilm", "distilgpt2", "bilstm_tagger")
SAVED = ("resnet18_batchnorm", "minilm")
STEPS, RATE = 20, 1e-4
OF_OWN_NORM, OF_WHOLE_NORM = 2e-3, 1e-6  # a gradient's error may be the sum of these shares
OF_FIRST_LOSS = 2e-3  # how far the two curves may part


def rows(output):
    """One row of scores for each label. An image has its classes on axis 1."""
    output = output.swapaxes(1, -1) if output.ndim == 4 else output
    return output.reshape(-1, output.shape[-1])


def labels_for(model: jn.Model, inputs: harness.Arrays):
    [output] = model.run(inputs).values()
    count, classes = rows(output).shape
    return np.random.default_rng(0).integers(0, classes, count)


def train(model: jn.Model, inputs: harness.Arrays, labels):
    """The first step's gradients by name, and the loss of each step."""
    optimizer = jn.optim.AdamW(model.parameters(), lr=RATE)

    @jn.jit
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(rows(model(inputs)), labels)
        loss.backward()
        optimizer.step()
        return loss

    first = step(inputs, labels).item()
    gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    return gradients, np.array([first, *(step(inputs, labels).item() for _ in range(STEPS - 1))])


def oracle_loss(oracle: Oracle, inputs: harness.Arrays, labels, sides=None):
    return torch.nn.functional.cross_entropy(rows(oracle(inputs, sides)), torch.from_numpy(labels))


def oracle_losses(oracle: Oracle, weights, inputs: harness.Arrays, labels):
    """The loss of each step, from PyTorch."""
    optimizer, losses = torch.optim.AdamW(weights, lr=RATE), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = oracle_loss(oracle, inputs, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def worst_share(gradients: harness.Arrays, loss, weights) -> float:
    """The largest error against the gradients of `loss`, as a share of its bound."""
    exact = [gradient.numpy() for gradient in torch.autograd.grad(loss, weights)]
    norms = np.array([np.linalg.norm(gradient) for gradient in exact])
    errors = [np.linalg.norm(a - b) for a, b in zip(gradients.values(), exact, strict=True)]
    return float(np.max(errors / (OF_OWN_NORM * norms + OF_WHOLE_NORM * np.linalg.norm(norms))))


def rectifier_sides(model: jn.Model, inputs: harness.Arrays) -> harness.Arrays:
    names = [node.inputs[0] for node in model.nodes if node.op_type in RECTIFIERS]
    return {name: x > 0 for name, x in model.run(inputs, names).items()} if names else {}


def compare(table: harness.Table, name: str, path: Path) -> bool:
    """Adds a model's row, and says whether it is within both bounds."""
    model, oracle, inputs = jn.load(path, mode="train"), Oracle(path), harness.inputs_of(path)
    [expected] = harness.peer(path, 1)(inputs).values()
    harness.checked_error(f"the oracle of {name}", oracle(inputs), expected)
    labels, sides = labels_for(model, inputs), rectifier_sides(model, inputs)
    gradients, losses = train(model, inputs, labels)
    model.release()
    weights = [oracle.weights[weight].requires_grad_() for weight in gradients]
    plain, same_sides = (
        worst_share(gradients, oracle_loss(oracle, inputs, labels, taken), weights)
        for taken in (None, sides)
    )
    exact = oracle_losses(oracle, weights, inputs, labels)
    gap = np.abs(losses - exact).max() / exact[0]
    table.row(name, len(weights), plain, same_sides, losses[0], losses[-1], f"{gap:.1e}")
    return plain <= 1 and gap <= OF_FIRST_LOSS


def check_saved(table: harness.Table, name: str, path: Path) -> None:
    model, inputs = jn.load(path, mode="train").train(), harness.inputs_of(path)
    [before] = model.run(inputs).values()
    train(model, inputs, labels_for(model, inputs))
    [after] = model.run(inputs).values()
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "tuned.onnx"))
        [theirs] = harness.peer(saved, 1)(inputs).values()
    moved = np.linalg.norm(after - before) / np.linalg.norm(before)
    table.row(name, f"{moved:.1e}", f"{harness.checked_error(name, theirs, after):.1e}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help="models (default: all)")
    args = parser.parse_args()
    paths = harness.built(args.models, args.names or MODELS + SAVED)
    table = harness.Table(
        f"Gradients and {STEPS} AdamW steps beside float64 PyTorch",
        *("model", "parameters", "worst share of the bound", "on the same sides"),
        *("first loss", "last loss", "largest gap over the first loss"),
    )
    failed = [name for name in paths if name in MODELS and not compare(table, name, paths[name])]
    table = harness.Table(
        "A fine-tuned model, saved and run in onnxruntime",
        *("model", "change of the output by training", "error against jitnet"),
    )
    for name in filter(SAVED.__contains__, paths):
        check_saved(table, name, paths[name])
    harness.print_hardware("torch", "onnxruntime")
    if failed:
        sys.exit(f"outside the bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main()
