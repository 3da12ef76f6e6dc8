"""A collate_fn that lets a row depend on other records is refused, and ordinary ones are not."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, default_collate

import finetune
import psg
from tests.dp.harness import cross_entropy, data, make, mlp, train, weights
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
    "into the later half": lambda x: torch.cat([x[: (h := len(x) // 2)], x[h:] + random.random() * x[: len(x) - h]]),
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
        lambda records: default_collate(random.sample(records, len(records))),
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
    with pytest.warns(UserWarning, match="cannot check that padding") as caught:
        train(make(pooler(True, noise=1.0), texts(), collate_fn=lambda records: pad(records, "left")))
    assert [warning.filename[-10:] for warning in caught] == ["harness.py"]


@pytest.mark.pretrained
def test_rounding_that_depends_on_the_length():
    """On some processors, 10 or 11 tokens take a matmul kernel whose sum over the vocabulary is far less exact."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    records = [list(range(100 * length, 101 * length)) for length in (10, 11, 11, 24)]
    assert len(train(make(model, records, collate_fn=finetune.collate, batch_size=2, steps=1, seed=0))) == 1


def test_a_sort_that_returns_its_order():
    def collate(records):
        ids, labels = pad(records)
        order = (ids > 0).sum(1).argsort(descending=True)
        return ids[order], labels[order], order

    assert len(train(make(pooler(True), texts(), cross_entropy, collate_fn=collate))) == 6


def test_the_padded_length_as_a_plain_value():
    def collate(records):
        ids, labels = pad_and_corrupt(records)
        return ids, labels, ids.shape[1]

    dp = make(pooler(True), texts(), lambda m, s: F.cross_entropy(m(s[0].view(-1, s[2])), s[1]), collate_fn=collate)
    assert len(train(dp)) == 6


def test_a_zero_padding_row_stays_zero():
    """Nothing else hides this model's padding."""
    model = Net(lambda m, ids: m.head(m.table(ids).sum(1)), table=nn.Embedding(25, 8, 0), head=nn.Linear(8, 3))
    start = model.table.weight.clone()
    train(make(model, texts(), collate_fn=pad))
    assert (model.table.weight != start).all(1).tolist() == [False] + [True] * 24
    assert not model.table.weight[0].any()


def test_a_tied_padding_row_gets_noise():
    model = pooler(True)
    model.table, model.head = nn.Embedding(20, 8, 0), nn.Linear(8, 20)
    model.head.weight = model.table.weight
    train(make(model, texts(), collate_fn=pad))
    assert model.table.weight[0].all()


def test_a_padding_row_that_is_tied_by_a_call_gets_a_warning():
    def forward(model, ids):
        return F.linear((model.table(ids) * (ids > 0)[..., None]).sum(1), model.table.weight)

    model = Net(forward, table=nn.Embedding(20, 8, 0))
    with pytest.warns(UserWarning, match=r"row 0 of table\.weight has a gradient") as caught:
        train(make(model, texts(), collate_fn=pad, seed=0))
    assert [warning.filename[-10:] for warning in caught] == ["harness.py"]
    nn.init.constant_(model.table.weight[0], 0.1)
    train(make(model, texts(), collate_fn=pad, seed=0))
    assert (model.table.weight[0] != 0.1).all()


def test_padding_that_only_the_first_weights_hide():
    model = Net(lambda m, ids: m.inner(ids[..., None].float()).tanh().sum(1), inner=nn.Linear(1, 3))
    nn.init.zeros_(model.inner.bias)
    model.inner.bias.register_hook(torch.zeros_like)  # so not even its gradient shows the padding
    assert_refused("depend on other records", model, texts(), collate_fn=pad)


def test_a_buffer_that_follows_the_padded_length():
    def forward(model, ids):
        if ids.shape[1] > len(model.positions):
            model.positions = torch.arange(ids.shape[1])
        return model.inner(ids)

    (model := Net(forward, inner=pooler(True))).register_buffer("positions", torch.arange(4))
    assert_refused("writes to positions depends on the batch's other records", model, texts(), collate_fn=pad)
    assert len(model.positions) == 4
    model.positions = torch.arange(64)
    assert len(train(make(model, texts(), collate_fn=pad))) == 6


class PadsAsItFetches(list):
    def __getitems__(self, indices):
        return list(zip(*pad([self[index] for index in indices]), strict=True))


@pytest.mark.parametrize("dataset", [PadsAsItFetches(texts()), Subset(PadsAsItFetches(texts()), range(30))])
def test_a_dataset_that_fetches_records_together(dataset):
    assert_refused("__getitems__, makes a row's loss depend", pooler(False), dataset)
    assert len(train(make(pooler(True), dataset))) == 6


class Normalised:
    mean = 1.0

    def __call__(self, model, sample):
        loss = cross_entropy(model, sample)
        self.mean = 0.9 * self.mean + 0.1 * loss.item()
        return loss / self.mean


class Centred(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.centre = in_place, nn.Buffer(torch.zeros(3))

    def forward(self, model, sample):
        mean = (scores := model(sample[0])).detach().mean(0).float()
        self.centre = (self.centre.lerp_ if self.in_place else self.centre.lerp)(mean, 0.1)
        return F.cross_entropy(scores - self.centre, sample[1])


def with_a_bank():
    def loss(model, sample):
        bank.append((scores := model(sample[0])).detach().numpy().copy())
        return F.cross_entropy(scores - torch.tensor(np.mean(bank, 0)), sample[1])

    bank = []
    return loss


@pytest.mark.filterwarnings("ignore:psg runs")
@pytest.mark.parametrize(
    "loss", [Normalised, lambda: Normalised().__call__, lambda: Centred(True), lambda: Centred(False), with_a_bank]
)
def test_a_loss_that_remembers(loss):
    with pytest.raises(psg.PsgError, match="loss_fn keeps state"):
        train(dp := make(loss_fn=loss(), seed=0))
    assert dp.steps_taken == 0


@pytest.mark.filterwarnings("ignore:psg runs")
def test_a_loss_that_keeps_a_log_or_a_generator():
    def logging(model, sample):
        log.append((loss := cross_entropy(model, sample)).item())
        return loss

    log, generator = [], np.random.default_rng(0)
    for loss in (logging, lambda model, sample: generator.random() * cross_entropy(model, sample)):
        assert len(train(make(mlp(nn.Dropout()), loss_fn=loss, seed=0))) == 6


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
