"""Training real models: gradients and losses beside float64 PyTorch, and the saved files.

An input of a rectifier or a max pool that lies within rounding of its kink can fall on the other
side in float32, and one such element can move a gradient past the bound. So the table also gives
float32 PyTorch's error, and jitnet's against an oracle that takes its side at each kink. The exit
status goes by the plain comparison.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import jitnet as jn
from bench import zoo
from bench.support import harness
from bench.support.oracle import KINKS, Oracle

MODELS = ("resnet18", "unet", "minilm", "distilgpt2", "bilstm_tagger")
SAVED = ("resnet18_batchnorm", "minilm")
STEPS, RATE = 20, 1e-4
OF_OWN_NORM, OF_WHOLE_NORM = 2e-3, 1e-6  # a gradient's error may be the sum of these shares
OF_FIRST_LOSS = 2e-3  # how far the two curves may part


def rows(output):
    """One row of scores for each label. An image has its classes on axis 1."""
    output = output.swapaxes(1, -1) if output.ndim == 4 else output
    return output.reshape(-1, output.shape[-1])


def labels_for(model: jn.Model, inputs: harness.Arrays, seed: int = 0):
    [output] = model.run(inputs).values()
    count, classes = rows(output).shape
    return np.random.default_rng(seed).integers(0, classes, count)


def losses_of(model: jn.Model, inputs: harness.Arrays, labels):
    """Trains the model, and gives the loss of each step."""
    optimizer = jn.optim.AdamW(model.parameters(), lr=RATE)

    @jn.jit
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(rows(model(inputs)), labels)
        loss.backward()
        optimizer.step()
        return loss

    return np.array([step(inputs, labels).item() for _ in range(STEPS)])


def gradients_of(model: jn.Model, inputs: harness.Arrays, labels, taps=()):
    """The gradients by name, and from the same plan the output and the tensors `taps`."""
    names = [model.outputs[0].name, *taps]
    model = model.prune(names)
    model.zero_grad()

    @jn.jit
    def differentiate(inputs, labels):
        results = model(inputs) if taps else [model(inputs)]
        jn.nn.cross_entropy(rows(results[0]), labels).backward()
        return [result.detach() for result in results]

    values = dict(zip(names, (x.numpy() for x in differentiate(inputs, labels)), strict=True))
    return {name: weight.grad.numpy() for name, weight in model.named_parameters()}, values


def oracle_loss(oracle: Oracle, inputs: harness.Arrays, labels, sides=None):
    return torch.nn.functional.cross_entropy(rows(oracle(inputs, sides)), torch.from_numpy(labels))


def oracle_losses(oracle: Oracle, names, inputs: harness.Arrays, labels):
    """The loss of each step, from PyTorch."""
    weights = [oracle.weights[name].requires_grad_() for name in names]
    optimizer, losses = torch.optim.AdamW(weights, lr=RATE), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = oracle_loss(oracle, inputs, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def oracle_gradients(oracle: Oracle, names, inputs: harness.Arrays, labels, sides=None):
    weights = [oracle.weights[name].requires_grad_() for name in names]
    found = torch.autograd.grad(oracle_loss(oracle, inputs, labels, sides), weights)
    return {name: gradient.numpy() for name, gradient in zip(names, found, strict=True)}


def worst_share(gradients: harness.Arrays, exact: harness.Arrays) -> float:
    """The largest error of a gradient, as a share of its bound."""
    norms = np.array([np.linalg.norm(gradient) for gradient in exact.values()])
    errors = [np.linalg.norm(gradients[name] - gradient) for name, gradient in exact.items()]
    return float(np.max(errors / (OF_OWN_NORM * norms + OF_WHOLE_NORM * np.linalg.norm(norms))))


class Errors(NamedTuple):
    """How far one step is from float64: in its output, and in its gradients."""

    output: str
    peer_output: str
    share: float
    peer_share: float
    share_on_same_sides: float


ERRORS = (
    *("output's error", "in float32 PyTorch"),
    *("worst share of the bound", "in float32 PyTorch", "on the same sides"),
)


def errors_of(model: jn.Model, path: Path, inputs: harness.Arrays, labels) -> Errors:
    oracle, peer = Oracle(path), Oracle(path, torch.float32)
    expected = oracle(inputs).numpy()
    harness.checked_error("the oracle", expected, *harness.peer(path, 1)(inputs).values())
    gradients, values = gradients_of(model, inputs, labels)
    outputs = *values.values(), peer(inputs).numpy()
    exact = oracle_gradients(oracle, gradients, inputs, labels)
    # Fetching more tensors changes the plan and so its rounding, so this run has its own gradients.
    kinks = dict.fromkeys(node.inputs[0] for node in model.nodes if node.op_type in KINKS)
    tapped, sides = gradients_of(model, inputs, labels, kinks)
    return Errors(
        *(f"{harness.checked_error(str(path), output, expected):.2e}" for output in outputs),
        worst_share(gradients, exact),
        worst_share(oracle_gradients(peer, gradients, inputs, labels), exact),
        worst_share(tapped, oracle_gradients(oracle, gradients, inputs, labels, sides)),
    )


def compare(table: harness.Table, name: str, path: Path) -> bool:
    """Adds a model's row, and says whether it is within both bounds."""
    model, inputs = jn.load(path, mode="train"), harness.inputs_of(path)
    labels, names = labels_for(model, inputs), list(dict(model.named_parameters()))
    errors, losses = errors_of(model, path, inputs, labels), losses_of(model, inputs, labels)
    model.release()
    exact = oracle_losses(Oracle(path), names, inputs, labels)
    gap = np.abs(losses - exact).max() / exact[0]
    table.row(name, len(names), *errors, losses[0], losses[-1], f"{gap:.1e}")
    return errors.share <= 1 and gap <= OF_FIRST_LOSS


def survey(seeds: int) -> None:
    """The U-Net's errors with other weights, images and labels, to tell chance from a fault."""
    table = harness.Table("The U-Net by seed", "seed", *ERRORS)
    for seed in range(seeds):
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as folder:
            zoo.unet().write(path := Path(folder, "unet.onnx"))
            model, inputs = jn.load(path, mode="train"), zoo.images(size=128, seed=seed)
            table.row(seed, *errors_of(model, path, inputs, labels_for(model, inputs, seed)))


def check_saved(table: harness.Table, name: str, path: Path) -> None:
    model, inputs = jn.load(path, mode="train").train(), harness.inputs_of(path)
    [before] = model.run(inputs).values()
    losses_of(model, inputs, labels_for(model, inputs))
    [after] = model.run(inputs).values()
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "tuned.onnx"))
        [theirs] = harness.peer(saved, 1)(inputs).values()
    moved = np.linalg.norm(after - before) / np.linalg.norm(before)
    table.row(name, f"{moved:.1e}", f"{harness.checked_error(name, theirs, after):.1e}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help="models (default: all)")
    parser.add_argument("--seeds", type=harness.positive, help="survey the U-Net instead")
    args = parser.parse_args()
    if args.seeds:
        return survey(args.seeds)
    paths = harness.built(args.models, args.names or MODELS + SAVED)
    table = harness.Table(
        f"Gradients and {STEPS} AdamW steps beside float64 PyTorch",
        *("model", "parameters", *ERRORS),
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
