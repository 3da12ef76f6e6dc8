"""Prints what the compiler makes for an H100 of each call that the kernel benchmark times. It needs no GPU.

    python -m tests.kernels.compile_table [PATTERN]

PATTERN is a regular expression that chooses among names such as "bert mlp/gram.square_norms/bf16".
"""

import re
import sys

import torch
import triton

from bench.report import markdown_table
from tests.kernels.compile_cases import LAYER_CASES
from tests.kernels.compile_report import report

HEADER = ["layer", "kernel", "dtype", "tile", "dot", "loads, B", "stages", "registers", "shared, KB", "per SM", "waves"]


def row(facts):
    return [
        *facts["case"].split("/"),
        "x".join(map(str, facts["tile"])),
        "wgmma" if facts["wgmma"] else "mma" if facts["tensor_cores"] else "-",
        ", ".join(map(str, facts["load_widths"])) or "-",
        facts["stages"],
        f"{facts['registers']}{', spills' * bool(facts['spills'])}",
        round(facts["shared"] / 1024),
        facts["blocks_per_sm"],
        f"{facts['waves']:.2f}",
    ]


if __name__ == "__main__":
    names = [name for name in LAYER_CASES if re.search("".join(sys.argv[1:2]), name)]
    caption = f"Compiled for sm_90 by Triton {triton.__version__} with torch {torch.__version__}."
    print(markdown_table(caption, HEADER, [row(report("sm_90", name)) for name in names]))
