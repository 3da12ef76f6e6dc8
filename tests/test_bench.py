"""The benchmark suite at toy size, and the parts of it that decide whether a figure can be trusted."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import contenders
from bench.checking import checked_steps, find_mismatch, loop_grads
from bench.config import ConfigError, Timing, load_config
from bench.memory import measure_memory, peak_bytes
from bench.report import markdown
from bench.timing import Race, plan_rounds
from bench.workloads import build

ROOT = Path(__file__).parents[1]
TOY = ROOT / "configs" / "bench-toy.toml"
CPU = torch.device("cpu")
MIB = 2**20

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="memory is measured through glibc")


def run_suite(*options):
    command = [sys.executable, "-m", "pytest", "bench", f"--config={TOY}", "-p", "no:cacheprovider", *options]
    # pytest-benchmark turns itself off if it believes that it is in an xdist worker.
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    # At toy size threads only wait for each other, which takes very long on a busy machine.
    env["OMP_NUM_THREADS"] = "1"
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_suite_checks_times_and_reports_every_kind_of_model(tmp_path):
    run = run_suite("--skip-memory", f"--benchmark-json={tmp_path / 'out.json'}")
    assert run.returncode == 0, run.stdout + run.stderr

    entries = {entry["param"]: entry for entry in json.loads((tmp_path / "out.json").read_text())["benchmarks"]}
    assert list(entries) == ["mlp", "cnn", "resnet", "vit", "gpt2", "bert"]
    for name, entry in entries.items():
        record = entry["extra_info"]
        figures = record["contenders"]
        assert record["format_version"] == 1
        assert figures["plain"]["ratio"] == 1
        assert entry["stats"]["rounds"] == len(figures["psg"]["seconds"]) == 2
        best_torch_func = "torch.func adapted" if name in ("vit", "gpt2", "bert") else "torch.func"
        for contender in ("psg", "psg.vmap(grad)", "Opacus", best_torch_func):
            assert figures[contender]["status"] == "ok", (name, contender, figures[contender])
        row = next(line for line in run.stdout.splitlines() if line.startswith(f"| {name} "))
        assert f"{figures['psg']['ratio']:.2f} (" in row
    assert "- bert, torch.func, raises: RuntimeError: vmap" in run.stdout
    assert "Allocator for the timings" in run.stdout


@needs_glibc
def test_suite_measures_the_clipped_sum(tmp_path):
    run = run_suite("--job=clipped_grads", "--workloads=mlp,cnn", f"--benchmark-json={tmp_path / 'out.json'}")
    assert run.returncode == 0, run.stdout + run.stderr
    records = [entry["extra_info"] for entry in json.loads((tmp_path / "out.json").read_text())["benchmarks"]]
    assert [(r["job"], r["contenders"]["psg"]["status"]) for r in records] == [("clipped_grads", "ok")] * 2
    assert records[0]["memory"]["psg_peak_bytes"] < records[0]["memory"]["result_bytes"] / 2
    assert "Time for clipped_grads" in run.stdout and "psg peak / plain peak" in run.stdout
    # A record with no job is of per-sample gradients.
    assert "Time for per_sample_grads" in markdown([{k: v for k, v in records[0].items() if k != "job"}])


def test_a_sum_without_clipping_is_found_wrong(monkeypatch):
    monkeypatch.setitem(contenders.JOBS["clipped_grads"], "unclipped", contenders.plain_step)
    steps, failures = checked_steps(build("cnn", load_config(TOY)), "clipped_grads")
    assert (list(steps), failures["unclipped"].status) == (["plain", "psg"], "wrong")


@needs_glibc
def test_memory_is_measured_apart_from_the_timing_allocator(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=20000000000")
    config = load_config(TOY)
    memory = measure_memory(["mlp"], config)["mlp"]
    assert memory.result_bytes == 16 * 4 * (257 * 512 + 513 * 512 + 513 * 10)
    assert 0 < memory.plain_peak_bytes < memory.result_bytes / 2
    assert 0.9 * memory.result_bytes < memory.psg_peak_bytes < 2 * memory.result_bytes


@needs_glibc
def test_peak_is_that_of_the_call_and_not_of_an_earlier_one():
    torch.ones(256 * MIB, dtype=torch.uint8)
    assert peak_bytes(lambda: torch.ones(64 * MIB, dtype=torch.uint8), CPU) == pytest.approx(64 * MIB, rel=0.1)


def test_workloads_are_seeded_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    first, second = (build("cnn", load_config(TOY)) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.parameters, second.parameters, rtol=0, atol=0)
    torch.testing.assert_close(first.batch, second.batch, rtol=0, atol=0)


def test_cpu_config_has_the_published_workloads():
    config = load_config(ROOT / "configs" / "bench-cpu.toml")
    assert list(config.workloads) == ["mlp", "cnn", "resnet", "vit", "gpt2", "gpt2-long", "bert", "host"]
    assert config.timing.min_rounds >= 5
    assert sum(p.numel() for p in build("cnn", config).parameters.values()) == 26_010


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda grad: grad.roll(1, dims=0), "0.bias of sample"),
        (lambda grad: grad * 1.01, "relative error of 0.009"),
        (lambda grad: grad.index_fill(0, torch.tensor(1), torch.nan), "sample 1 has a relative error of inf"),
        (lambda grad: grad.sum(0), "0.bias has shape (16,), not (3, 16)"),
        (lambda grad: None, "no gradient for 0.bias"),
    ],
)
def test_check_finds_a_wrong_answer(spoil, words):
    workload = build("cnn", load_config(TOY))
    expected = loop_grads(workload)
    grads = contenders.torch_func_step(workload)()
    assert find_mismatch(grads, expected, 3) is None
    assert words in find_mismatch({**grads, "0.bias": spoil(grads["0.bias"])}, expected, 3)


def test_peer_that_raises_or_is_wrong_is_reported_and_not_timed(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "Opacus", lambda workload: lambda: 1 / 0)
    monkeypatch.setitem(contenders.CONTENDERS, "torch.func", contenders.plain_step)
    steps, failures = checked_steps(build("cnn", load_config(TOY)))
    assert not {"Opacus", "torch.func"} & set(steps)
    assert (failures["Opacus"].status, failures["Opacus"].reason) == ("raises", "ZeroDivisionError: division by zero")
    assert failures["torch.func"].status == "wrong"


def test_every_round_runs_every_contender_once():
    calls = []
    steps = {name: lambda name=name: calls.append(name) for name in ("plain", "psg", "peer")}
    times = Race(steps, Timing(6, 6, 100), CPU).finish()
    rounds = [tuple(calls[start : start + 3]) for start in range(0, len(calls), 3)]
    assert [sorted(names) for names in rounds] == [sorted(steps)] * 7
    assert len(set(rounds[1:])) > 1
    assert [len(figures.seconds) for figures in times.values()] == [6, 6, 6]


def test_only_a_very_slow_peer_runs_fewer_rounds():
    timing = Timing(min_rounds=5, max_rounds=50, seconds=8)
    warm_up = {"plain": 0.25, "psg": 3, "near": 2.4, "slow": 3, "slowest": 20}
    assert plan_rounds(warm_up, timing) == {"plain": 5, "psg": 5, "near": 5, "slow": 2, "slowest": 0}
    assert plan_rounds({"plain": 0.125, "psg": 0.125}, timing) == {"plain": 32, "psg": 32}
    assert plan_rounds({"plain": 0.001, "psg": 0.001}, timing) == {"plain": 50, "psg": 50}


def test_config_may_have_a_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "windows.toml"
    path.write_text(TOY.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(path).workloads == load_config(TOY).workloads


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2\nnew_key = 1", "version is 2, but this suite reads version 1"),
        ("version = 1", "", "missing key version"),
        ("seed = 0", "sead = 0", "unknown key sead; the keys here are version, device, seed"),
        ("seed = 0", "seed = ", "not valid TOML"),
        ('"cpu"', '"tpu"', "device must be one of cpu, cuda, got 'tpu'"),
        ("max_rounds = 2", "max_rounds = 1", "timing.max_rounds must be an integer of at least 2, got 1"),
        ("seconds = 0.1", "seconds = nan", "timing.seconds must be a positive, finite number, got nan"),
        ('model = "mlp"', "", "missing key workloads.mlp.model"),
        ('model = "mlp"', 'model = ["mlp"]', "workloads.mlp.model must be one of mlp, cnn"),
        ("inputs = 256", "", "missing key workloads.mlp.inputs"),
        ("inputs = 256", "inputs = 256\nheads = 2", "unknown key workloads.mlp.heads"),
        ("batch_size = 16", "batch_size = true", "workloads.mlp.batch_size must be an integer of at least 1, got True"),
        ("heads = 2", "heads = 3", "workloads.vit.width (8) must be a multiple of heads (3)"),
        ("[workloads.mlp]", "[workloads]\nodd = 1\n[workloads.mlp]", "workloads.odd must be a table, got 1"),
    ],
)
def test_config_error_names_the_file_and_the_key(tmp_path, old, new, words):
    path = tmp_path / "bad.toml"
    path.write_text(TOY.read_text().replace(old, new, 1))
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert words in str(caught.value)


def test_missing_config_and_unknown_workload_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.toml: cannot be read"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(ConfigError, match="no workload 'llama'; it has mlp, cnn"):
        build("llama", load_config(TOY))
