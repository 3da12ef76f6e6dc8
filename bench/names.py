"""The names that configs, options and results share."""

PER_SAMPLE, NORMS, CLIPPED, DP_STEP = JOBS = ("per_sample_grads", "grad_norms", "clipped_grads", "dp_step")

# The weights are fp32 in all three. "tf32" lets a GPU's matmuls and convolutions round to TF32, and "bfloat16" runs the
# forward pass under autocast.
FLOAT32, TF32, BFLOAT16 = DTYPES = ("float32", "tf32", "bfloat16")

PLAIN = "plain"
PSG, PSG_TRITON, PSG_TORCH = PSG_BACKENDS = ("psg", "psg triton", "psg torch")
PSG_VMAP = "psg.vmap(grad)"
LOOP, FUNC, FUNC_ADAPTED, EXPANDED, HOOKS, GHOST = EAGER_PEERS = (
    "loop",
    "torch.func",
    "torch.func adapted",
    "ExpandedWeights",
    "Opacus hooks",
    "Opacus ghost",
)
FUNC_COMPILED = "torch.func compiled"

EAGER = (PLAIN, *PSG_BACKENDS, PSG_VMAP, *EAGER_PEERS)
CONTENDERS = (*EAGER, FUNC_COMPILED)
# These stand for their members wherever contenders are listed.
GROUPS = {"all": CONTENDERS, "eager": EAGER, "compiled": (FUNC_COMPILED,), "none": ()}
