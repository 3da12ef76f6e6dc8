"""Every contender does every job on every kind of model, and is the thing that its name says."""

from functools import partial

import pytest
import torch

from bench import names
from bench.arena import Arena
from bench.config import load_config
from bench.contenders import CONTENDERS, common
from bench.errors import Failure
from bench.names import CLIPPED, DP_STEP
from bench.selection import Task, select, tasks
from bench.workloads import build
from tests.bench.harness import TOY

pytestmark = [
    pytest.mark.usefixtures("tf32_restored", "child_environment"),
    pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:There is a performance drop"),
]

MODELS = list(load_config(TOY).workloads)
# resnet50 has the same layers as resnet, whose stock widths make it slow.
CASES = [*((name, "float32") for name in MODELS if name != "resnet"), ("gpt2", "bfloat16"), ("vit", "bfloat16")]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_every_eager_contender_is_right_and_runs_again(name, dtype):
    arena, failed = Arena(), {}
    for task in tasks(select(load_config(TOY), workloads=name, dtypes=dtype)):
        for contender in task.contenders:
            try:
                arena.check(task, contender)
                assert arena.time(task, contender) > 0
            except RuntimeError as error:
                failed[contender.name] = Failure.of(error).reason
    # transformers branches on its mask, and ExpandedWeights does not follow autocast.
    expected = [names.FUNC] * (name in ("gpt2", "bert", "llama")) + [names.EXPANDED] * (dtype == "bfloat16")
    assert list(failed) == expected, failed


@pytest.mark.parametrize("name", MODELS)
def test_the_losses_are_those_of_single_samples(name):
    workload = build(name, load_config(TOY))
    single = [workload.loss_fn(workload.model, workload.samples(i, i + 1)) for i in range(workload.batch_size)]
    torch.testing.assert_close(workload.losses_fn(workload.model, workload.batch), torch.stack(single))


def test_the_compiled_contender_is_one_graph(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(g) or g.forward))
    Arena().check(Task(load_config(TOY), "gpt2", "float32", DP_STEP), CONTENDERS[names.FUNC_COMPILED])
    assert len(graphs) == 1


@pytest.mark.parametrize("name", [names.PSG, names.LOOP, names.EXPANDED, names.HOOKS, names.GHOST])
def test_a_dp_step_adds_noise_and_moves_only_its_own_weights(name, monkeypatch):
    monkeypatch.setattr(common, "NOISE_MULTIPLIER", 1e6)
    workload, weights = build("cnn", load_config(TOY)), []
    before = {key: p.clone() for key, p in workload.parameters.items()}
    make_optimizer = common.make_optimizer
    monkeypatch.setattr(common, "make_optimizer", lambda p: weights.append(p) or make_optimizer(p))
    step = CONTENDERS[name].jobs[DP_STEP](workload)
    rows = torch.cat([mean.flatten() for mean in step().values()])
    assert rows.std().item() == pytest.approx(1e6 / workload.batch_size, rel=0.03)
    assert all(not torch.equal(weights[0][key], value) for key, value in before.items())
    torch.testing.assert_close(workload.parameters, before, rtol=0, atol=0)


def test_the_plain_dp_step_gives_the_optimiser_the_mean_gradient():
    workload, plain = build("cnn", load_config(TOY)), CONTENDERS[names.PLAIN].jobs
    expected = {key: total / workload.batch_size for key, total in plain[CLIPPED](workload)().items()}
    torch.testing.assert_close(plain[DP_STEP](workload)(), expected)


def test_ghost_mode_stores_gradients_only_for_tied_weights_and_norm_layers(monkeypatch):
    from opacus.grad_sample import grad_sample_module_fast_gradient_clipping as ghost

    stored, store = set(), ghost.create_or_accumulate_grad_sample
    monkeypatch.setattr(
        ghost, "create_or_accumulate_grad_sample", lambda **kw: stored.add(kw["param"].shape) or store(**kw)
    )
    CONTENDERS[names.GHOST].jobs[CLIPPED](build("gpt2", load_config(TOY)))()
    assert stored == {(32, 8), (6, 8), (8,)}


def test_a_run_during_which_the_driver_allocated_is_repeated(monkeypatch):
    arena, task = Arena(), Task(load_config(TOY), "cnn", "float32", CLIPPED)
    monkeypatch.setattr(arena, "_driver_allocations", iter([0, 1, 1, 1]).__next__)
    seconds = iter([1, 2, 3])
    monkeypatch.setattr("bench.arena.seconds_of", lambda *_: next(seconds))
    assert [arena.time(task, CONTENDERS[names.PLAIN]) for _ in range(2)] == [2, 3]
