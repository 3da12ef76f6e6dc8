from bench import launches
from bench.config import FOLDER, load_config
from bench.workloads import build

TOY = FOLDER / "bench-toy.toml"


def test_a_plain_step_is_counted_without_views():
    plain, by_torch, by_triton, kernels = launches.count(build("mlp", load_config(TOY)))
    # Forward: 3 matmuls, 2 ReLUs, 2 for the loss. Backward: a seed, 2, 2, 5 matmuls and 3 sums for the biases.
    assert plain == 7 + 13
    assert by_torch > by_triton > kernels > 0


def test_the_table_has_a_row_for_each_workload(capsys):
    assert launches.main(["--config", str(TOY), "--workloads", "cnn,vit"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[4:]] == ["cnn", "vit"]
