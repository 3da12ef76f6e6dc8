import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from psg.factors import Rows
from tests.oracle import Net, check, probed, randn
from tests.rules.harness import check_rule, terms_of, weight


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_bags(data):
    """There are few ids, so bags repeat some, and some bags are empty or all padding."""
    torch.manual_seed(data.draw(st.integers(0, 9)))
    mode, size = data.draw(st.sampled_from(["sum", "mean", "max"])), data.draw(st.integers(1, 3))
    form = data.draw(st.sampled_from(["rows", "offsets", "with the last offset"]))
    options = {"mode": mode, "padding_idx": data.draw(st.sampled_from([None, 0, 2, -1]))}
    options["include_last_offset"] = form == "with the last offset"
    scaled, dtype = mode == "sum" and data.draw(st.booleans()), data.draw(st.sampled_from([torch.int32, torch.int64]))
    ids = torch.randint(4, (size, 2, 3) if form == "rows" else (size, 6), dtype=dtype)
    offsets = F.pad(torch.randint(7, (size, 3), dtype=dtype).sort().values, (1, 0))
    offsets = F.pad(offsets, (0, 1), value=6) if options["include_last_offset"] else offsets

    def forward(s, ids, offsets, scales):
        scales = scales[0] * s.gain if scaled else None
        starts = None if form == "rows" else offsets[0]
        return F.embedding_bag(ids[0], s.w, starts, per_sample_weights=scales, **options) * s.gain

    table = weight(4, data.draw(st.sampled_from([1, 3])), strided=data.draw(st.booleans()))
    model = Net(forward, w=table.requires_grad_(data.draw(st.integers(0, 4)) < 4), gain=weight())
    check_rule(model, (ids, offsets, randn(*ids.shape)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_yield_rows(mode):
    (term,) = terms_of(nn.EmbeddingBag(6, 3, mode=mode), (torch.randint(6, (3, 5)),))["weight"]
    assert isinstance(term, Rows)


def test_rows_that_tie_for_the_maximum():
    layer = nn.EmbeddingBag.from_pretrained(torch.ones(6, 3).double(), freeze=False, mode="max")
    check_rule(layer, (torch.randint(6, (3, 5)),))


def test_a_sparse_table():
    check_rule(nn.EmbeddingBag(6, 3, sparse=True).double(), (torch.randint(6, (3, 5)),))


def test_trainable_scales():
    def forward(s, ids):
        return F.embedding_bag(ids, s.w, mode="sum", per_sample_weights=s.scales)

    check_rule(Net(forward, w=weight(6, 3), scales=weight(1, 5)), (torch.randint(6, (3, 5)),), "rule vmap")


def test_scaling_by_frequency_counts_within_a_sample():
    check_rule(nn.EmbeddingBag(3, 2, scale_grad_by_freq=True).double(), (torch.randint(3, (3, 5)),), "vmap")


def test_no_ids():
    model = Net(lambda s, ids: s.bags(ids[0], torch.tensor([0, 0])) + 1, bags=nn.EmbeddingBag(6, 3).double())
    check_rule(model, (torch.randint(6, (3, 0)),), None)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 6]])
def test_offsets_outside_a_sample_stay_an_error(offsets):
    model = Net(lambda s, ids: s.bags(ids[0], torch.tensor(offsets)), bags=nn.EmbeddingBag(6, 3))
    with pytest.raises(RuntimeError, match="offsets"):
        check(model, (torch.randint(6, (3, 5)),), probed)
