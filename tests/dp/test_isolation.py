"""A collate_fn that lets a row depend on other records is refused, and ordinary ones are not."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import psg
from tests.dp.harness import data, make, mlp, train, weights
from tests.oracle import Net


def assert_refused(words, model, *args, **options):
    start = weights(model)
    for seed in range(3):
        dp = make(model, *args, seed=seed, **options)
        with pytest.raises(psg.PsgError, match=words):
            train(dp)
        assert dp.steps_taken == 0
    assert torch.equal(weights(model), start)
    assert all(module.training for module in model.modules())


def on_inputs(function):
    def collate(records):
        x, y = default_collate(records)
        return function(x), y

    return collate


OWN = np.random.default_rng(0)
MIXERS = {
    "mixup": lambda x: torch.lerp(x, x[torch.randperm(len(x))], float(np.random.beta(0.4, 0.4))),
    "mixup now and then": lambda x: (x + x.flip(0)) / 2 if random.random() < 0.2 else x,
    "fixed mixup": lambda x: 0.9 * x + 0.1 * x.roll(1, 0),
    "with earlier rows": lambda x: x.cumsum(0),
    "centred": lambda x: x - x.mean(0),
    "scaled by the largest, with noise": lambda x: x / x.abs().max() + 0.1 * torch.randn_like(x),
    "slightly": lambda x: x + 1e-3 * x.mean(0),
    "one record for all": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("name", MIXERS)
def test_mixing(name, batch_size):
    options = {"collate_fn": on_inputs(MIXERS[name]), "batch_size": batch_size}
    assert_refused(r"depend on other records.*record \d+ differs by", mlp(nn.Dropout(0.5)), **options)


def test_a_statistic_in_a_plain_value():
    def collate(records):
        return *default_collate(records), 1 / len(records)

    assert_refused(
        "depend on other", mlp(), None, lambda m, s: s[2] * F.cross_entropy(m(s[0]), s[1]), collate_fn=collate
    )


def test_a_generator_that_psg_cannot_control():
    collate = on_inputs(lambda x: x + x[OWN.permutation(len(x))])
    assert_refused("generator or a state of its own", mlp(), collate_fn=collate)


@pytest.mark.parametrize(
    "collate",
    [
        lambda records: default_collate(records * 2),
        lambda records: default_collate(records[::2]),
        lambda records: torch.cat([x for x, _ in records])[None],
    ],
)
def test_a_changed_row_count(collate):
    assert_refused(r"collating \d+ records gave \d+ rows", mlp(), collate_fn=collate)


def test_the_row_count_of_every_batch():
    dp = make(collate_fn=lambda records: default_collate(records[: 1 if dp.steps_taken else None]), seed=0)
    with pytest.raises(psg.PsgError, match="gave 1 rows"):
        train(dp)
    assert dp.steps_taken == 1


def writes_to_its_records(records):
    return default_collate([(x.clamp_(-1, 1).mul(2), y) for x, y in records])


@pytest.mark.parametrize(
    "collate",
    [
        on_inputs(lambda x: x / 255),
        on_inputs(lambda x: F.normalize(x @ torch.ones(5, 5).double().tril())),
        on_inputs(lambda x: x + torch.randn_like(x)),
        on_inputs(lambda x: torch.stack([row.flip(0) if random.random() < 0.5 else row for row in x])),
        on_inputs(lambda x: x * np.random.rand()),
        lambda records: default_collate(sorted(records, key=lambda record: float(record[0][0]))),
        writes_to_its_records,
    ],
)
def test_transforms_of_single_records(collate):
    assert len(train(make(mlp(nn.Dropout(0.5)), collate_fn=collate, seed=0))) == 6


def texts(lengths=range(2, 42)):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(1, 20, (length,), generator=generator), length % 3) for length in lengths]


def pad(records, side="right"):
    ids, labels = zip(*records, strict=True)
    return pad_sequence(list(ids), batch_first=True, padding_side=side), torch.tensor(labels)


def pad_sorted(records):
    return pad(sorted(records, key=lambda record: -len(record[0])))


def pad_and_corrupt(records):
    ids, labels = pad(records)
    return ids.masked_fill((torch.rand(ids.shape) < 0.2) & (ids > 0), 1), labels


def pooler(masked, noise=0.0):
    def forward(model, ids):
        x = model.dropout(model.table(ids))
        x = x + noise * torch.randn_like(x) if noise else x
        return model.head((x * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1) if masked else x.mean(1))

    head = nn.Linear(8, 3)
    nn.init.zeros_(head.weight)  # so the first loss is the same for any input
    return Net(forward, table=nn.Embedding(20, 8), dropout=nn.Dropout(0.3), head=head)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("collate", [pad, lambda records: pad(records, "left"), pad_sorted, pad_and_corrupt])
def test_padding_needs_a_mask(collate, autocast):
    with torch.autocast("cpu", enabled=autocast):
        assert_refused("padding that the model or the loss does not mask", pooler(False), texts(), collate_fn=collate)
        assert len(train(make(pooler(True), texts(), collate_fn=collate, seed=0))) == 6


def test_one_long_record_in_the_first_batch():
    assert_refused("padding", pooler(False), texts([5] * 133 + [6] + [5] * 166), collate_fn=pad, batch_size=300)


def test_padding_to_a_fixed_length_needs_none():
    def collate(records):
        return default_collate([(F.pad(ids, (0, 50 - len(ids))), label) for ids, label in records])

    assert len(train(make(pooler(False), texts(), collate_fn=collate))) == 6


def test_a_loss_that_stays_random_gets_a_warning():
    with pytest.warns(UserWarning, match="cannot check that padding"):
        train(make(pooler(True, noise=1.0), texts(), collate_fn=lambda records: pad(records, "left")))


def test_the_check_leaves_no_trace():
    def collate(records):
        return *default_collate(records), len(records)  # which makes it run the model

    found = []
    for collate_fn in (None, collate):
        torch.manual_seed(0)
        model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(7, 7)), nn.Dropout(0.5))
        train(make(model, data(), lambda m, s: F.cross_entropy(m(s[0]), s[1]), collate_fn=collate_fn, seed=0))
        found.append((model.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({str(number): number for number in range(22)}, "21"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="0", mask_token="20", unk_token="21")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hugging_faces_collators(tokenizer, dtype):
    import transformers as hf

    records = [{"input_ids": ids.tolist()} for ids, _ in texts()]
    sizes = {"vocab_size": 22, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = hf.BertForMaskedLM(hf.BertConfig(intermediate_size=16, **sizes)).to(dtype)
    assert len(train(make(bert, records, collate_fn=hf.DataCollatorForLanguageModeling(tokenizer), seed=0))) == 6
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(bos_token_id=1, eos_token_id=1, **sizes)).to(dtype)
    causal = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert len(train(make(gpt2, records, collate_fn=causal, seed=0))) == 6
    assert_refused("gave 1 rows", gpt2, records, collate_fn=hf.DataCollatorWithFlattening())

    def on_the_left(records):  # which moves each token's position
        batch = tokenizer.pad(records, padding_side="left", return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    assert_refused("depend on other records", gpt2, records, collate_fn=on_the_left)
