"""The names of the workloads and contenders. It imports no torch, so that the command starts at once."""

EAGER, FRAMEJIT, PEER, ONNX_RUNTIME = "eager", "framejit", "torch.compile", "onnxruntime"
FRAMEJIT_GRAPHS, PEER_GRAPHS = "framejit+graphs", "torch.compile+graphs"  # with CUDA graphs

CONTENDERS = {
    "cpu": (FRAMEJIT, EAGER, PEER, ONNX_RUNTIME),
    "cuda": (FRAMEJIT, EAGER, PEER, FRAMEJIT_GRAPHS, PEER_GRAPHS),
}
COMPILERS = (FRAMEJIT, PEER)

# Workload `some-name` of a group is the function `some_name` in the module `workloads/<group>.py`.
GROUPS = {
    "call": ("multiply-add", "policy-mlp"),
    "kernel": ("bias-gelu", "residual-layer-norm", "masked-softmax", "cross-entropy"),
    "model": ("minilm", "bert", "distilgpt2", "resnet50", "smollm2"),
    "train": ("gpt2", "resnet18-adamw", "mlp-adamw"),
    "norm": ("layer-norm-backward",),
    "dynamic": ("minilm-200-batches", "minilm-8x64", "scalars"),
    "generate": ("smollm2-default-cache", "smollm2-static-cache", "t5-default-cache", "t5-static-cache"),
    "startup": ("import", "layers", "loop"),
}
GROUPS_WITH_COLD_RUNS = ("call", "kernel", "model", "train")
