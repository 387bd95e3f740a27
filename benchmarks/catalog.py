"""The names of the workloads and contenders. It imports no torch, so that the command starts at once."""

EAGER, FRAMEJIT, PEER, ONNX_RUNTIME, JAX = "eager", "framejit", "torch.compile", "onnxruntime", "jax"
OPENVINO, LLAMA = "openvino", "llama.cpp"
PEER_TUNED = "torch.compile+tuned"  # with frozen weights and max-autotune
FRAMEJIT_GRAPHS, PEER_GRAPHS = "framejit+graphs", "torch.compile+graphs"  # with CUDA graphs

CONTENDERS = {
    "cpu": (FRAMEJIT, EAGER, PEER, PEER_TUNED, ONNX_RUNTIME, OPENVINO, JAX),
    "cuda": (FRAMEJIT, EAGER, PEER, FRAMEJIT_GRAPHS, PEER_GRAPHS),
}
COMPILERS = (FRAMEJIT, PEER, JAX)
OWN_THREADS = (ONNX_RUNTIME, OPENVINO, JAX)  # they do not use torch's pool

# Workload `some-name` of a group is the function `some_name` in the module `workloads.<group>`.
GROUPS = {
    "call": ("multiply-add", "policy-mlp"),
    "kernel": ("bias-gelu", "residual-layer-norm", "masked-softmax", "cross-entropy"),
    "model": ("minilm", "bert", "distilgpt2", "resnet50", "smollm2"),
    "train": ("gpt2", "resnet18-adamw", "mlp-adamw"),
    "norm": ("layer-norm-backward",),
    "dynamic": ("minilm-200-batches", "minilm-8x64", "scalars"),
    "generate": ("smollm2-default-cache", "smollm2-static-cache", "t5-default-cache", "t5-static-cache"),
    "narrow": (
        *("minilm-bf16", "bert-bf16", "distilgpt2-bf16", "resnet50-bf16", "smollm2-bf16"),
        *("minilm-dynamic8", "bert-dynamic8"),
        *("decode-float32", "prompt-float32"),
        *(f"{job}-{weights}" for job in ("decode", "decode8", "prompt") for weights in ("bf16", "int8", "int4")),
    ),
    "research": (
        *("hmc", "pinn", "wgan-gp", "per-sample-grads", "jacobian"),
        *("gae", "cell-100", "cell-500", "kalman", "conjugate-gradient"),
        *("lstm-tagger", "lstm-packed", "gru-tagger", "gru-packed"),
        *("stencil-roll", "nbody", "split-step-fft", "lennard-jones", "tiny-with-gradients"),
        *("top-p-sampling", "warp-and-keypoints"),
        *("lora-bf16", "lora-fp32", "mlp-bf16", "ppo", "gnn"),
        *("gcn-sparse-mm", "moe", "recommender", "einops-attention", "muon-ema"),
    ),
    "startup": ("import", "layers", "loop", "first-requests"),
}
GROUPS_WITH_COLD_RUNS = ("call", "kernel", "model", "train", "research")
_IN_JAX = (
    *("hmc", "pinn", "per-sample-grads", "jacobian"),
    *("gae", "cell-500", "kalman", "conjugate-gradient", "stencil-roll", "nbody"),
)


def takes_part(contender: str, group: str, workload: str) -> bool:
    if contender == JAX:
        return workload in _IN_JAX
    if contender == LLAMA:
        return workload.startswith(("decode-", "prompt-"))
    if group == "narrow":
        rival = {"bf16": OPENVINO, "dynamic8": ONNX_RUNTIME}.get(workload.split("-")[1])
        return contender in (EAGER, FRAMEJIT) or (contender == rival and workload.split("-")[0] in GROUPS["model"])
    if contender in (ONNX_RUNTIME, OPENVINO, PEER_TUNED):
        return group == "model"
    # torch.compile cannot differentiate twice, and would take hours to unroll the loops.
    return group != "research" or not contender.startswith(PEER)
