"""Models on which other tools fail."""

import pytest
import torch

import psg
from tests.cases import library_models, models
from tests.oracle import TOLERANCES, assert_equal, cast, loop, quietly

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CASES = models.CASES | library_models.CASES
LOOPED = {
    "lstm_packed",
    "mixture_of_experts",
    "old_style_function_on_weight",
    "gradient_checkpointing",
    "parameter_gradient_hook",
    "gradient_penalty",
}
# These compute their loss or their norms in fp32 whatever the model's dtype.
PARTLY_FP32 = {"gpt2", "llama", "llama_lora_padded"}


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"batchnorm_train_frozen"}))
def test_case(name, chunk_size):
    model, batch, loss_fn = CASES[name]()
    if name == "autocast_bfloat16":
        precision = torch.bfloat16
    else:
        model, batch = model.double(), cast(batch, torch.float64)
        precision = torch.float32 if name in PARTLY_FP32 else torch.float64
    # Outside `quietly`, a fall to the loop fails the test.
    found = (quietly if name in LOOPED else psg.per_sample_grads)(model, batch, loss_fn, chunk_size=chunk_size)
    assert_equal(found, loop(model, batch, loss_fn), TOLERANCES[precision])


def test_batchnorm_in_training_mode_is_refused():
    with pytest.raises(psg.PsgError, match=r"module '1' \(BatchNorm2d\).*GroupNorm.*\.eval\(\)"):
        psg.per_sample_grads(*CASES["batchnorm_train_frozen"]())
