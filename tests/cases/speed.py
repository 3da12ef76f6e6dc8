"""Times each case against the plain per-sample loop: `python -m tests.cases.speed [case ...]`."""

import argparse
import sys
import warnings
from functools import partial

import torch
from tqdm import tqdm

import psg
from bench.config import Timing
from bench.contenders import MAX_GRAD_NORM
from bench.environment import cpu_name
from bench.names import CLIPPED, PER_SAMPLE, PLAIN
from bench.report import markdown_table
from bench.timing import Race, seconds_of
from tests.cases import library_models, models
from tests.oracle import map_batch

CASES = models.CASES | library_models.CASES
REFUSED = "batchnorm_train_frozen"
BATCH_SIZE, TARGET = 32, 1.5


def enlarged(tensor):
    """Ids, masks and labels repeat. Real values are drawn afresh, so that no two samples are alike."""
    rows = tensor[torch.arange(BATCH_SIZE) % len(tensor)]
    return tensor.mean() + tensor.std() * torch.randn_like(rows) if tensor.is_floating_point() else rows


def steps(model, batch, loss_fn):
    parameters = [p for p in model.parameters() if p.requires_grad]

    def plain():
        rows = []
        for i in range(BATCH_SIZE):
            loss = loss_fn(model, map_batch(lambda t, i=i: t[i : i + 1], batch))
            rows.append(torch.autograd.grad(loss, parameters, materialize_grads=True))
        return [torch.stack(column).to_dense() for column in zip(*rows, strict=True)]

    return {
        PLAIN: plain,
        PER_SAMPLE: lambda: psg.per_sample_grads(model, batch, loss_fn),
        CLIPPED: lambda: psg.clipped_grads(model, batch, loss_fn, max_grad_norm=MAX_GRAD_NORM),
    }


def measure(name, timing):
    """The median seconds of each contender's steady step."""
    model, batch, loss_fn = CASES[name]()
    contenders = steps(model, map_batch(enlarged, batch), loss_fn)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "psg runs|Using padding='same'")
        for step in contenders.values():  # first calls would make the race's own warm-up plan too few rounds
            step()
        timers = {name: partial(seconds_of, step, torch.device("cpu")) for name, step in contenders.items()}
        times = Race(timers, timing).finish()
    return {contender: found.median_seconds for contender, found in times.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.cases.speed", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help="all by default")
    parser.add_argument("--seconds", type=float, default=2, help="a case gets as many rounds as fit, from 11 to 200")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no {', '.join(unknown)}. The cases are {', '.join(CASES)}")
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be a positive number, not {options.seconds}")
    rows, ratios = [], {}
    for name in tqdm(options.cases or CASES, disable=None, leave=False):
        if name == REFUSED:
            rows.append([name, "", "refused", "refused"])
            continue
        seconds = measure(name, Timing(11, 200, options.seconds))
        found = {(name, job): seconds[job] / seconds[PLAIN] for job in (PER_SAMPLE, CLIPPED)}
        rows.append([name, f"{1000 * seconds[PLAIN]:.1f}", *(f"{ratio:.2f}" for ratio in found.values())])
        ratios |= found
    caption = f"A steady step over the plain per-sample loop at B = {BATCH_SIZE}, as a ratio of medians."
    print(markdown_table(caption, ["case", "loop, ms", PER_SAMPLE, CLIPPED], rows))
    over = sum(ratio > TARGET for ratio in ratios.values())
    if ratios:
        name, job = worst = max(ratios, key=ratios.get)
        print(f"\nThe worst ratio is {ratios[worst]:.2f}, for {job} on {name}. Above the target of {TARGET}: {over}.")
    print(f"On {cpu_name()} with {torch.get_num_threads()} CPU threads, torch {torch.__version__}.")
    return bool(over)


if __name__ == "__main__":
    sys.exit(main())
