"""Uses framejit as a newcomer would, on models from torchvision, timm, diffusers, PyTorch Geometric, torchdiffeq and
GPyTorch. Each job must agree with eager. Its graphs, breaks and speed beside eager's are printed.

It needs the `libraries` extra. The weights are random, so nothing is downloaded.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from conformance.jobs import Jit, parser_for, run_jobs

Step = Callable[[], Any]
JOBS: dict[str, Callable[[Jit], Step]] = {}  # each builds its model, and gives what a user would call repeatedly


def job(make: Callable[..., Step], *variants: str) -> None:
    for variant in variants:
        JOBS[f"{make.__name__} {variant}"] = functools.partial(make, variant)


def inference(model: Any, *args: Any, **kwargs: Any) -> Step:
    return torch.no_grad()(lambda: model(*args, **kwargs))


def training(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Step:
    def step() -> Any:
        model.zero_grad()
        (loss := loss_of()).backward()
        return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    return step


def torchvision_classifier(name: str, jit: Jit) -> Step:
    from torchvision import models

    return inference(jit(models.get_model(name).eval()), torch.rand(1, 3, 224, 224))


def torchvision_dense(name: str, jit: Jit) -> Step:
    from torchvision import models

    model = models.get_model(name, weights_backbone=None, num_classes=5).eval()
    images = torch.rand(1, 3, 160, 160)
    if "rcnn" not in name and "ssd" not in name:
        return inference(jit(model), images)
    detect = inference(jit(model), list(images))
    return lambda: detect()[0]["scores"][:10]  # with random weights, boxes of nearly equal scores may swap


def torchvision_transforms(name: str, jit: Jit) -> Step:
    from torchvision.transforms import v2

    steps = {
        "evaluation": [v2.Resize(256), v2.CenterCrop(224)],
        "augmentation": [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)],
    }[name]
    transform = v2.Compose([v2.ToDtype(torch.float32, scale=True), *steps, v2.Normalize([0.5] * 3, [0.2] * 3)])
    return inference(jit(transform), torch.randint(256, (3, 300, 400), dtype=torch.uint8))


def timm_inference(name: str, jit: Jit) -> Step:
    import timm

    model = timm.create_model(name).eval()
    return inference(jit(model), torch.rand(1, *model.default_cfg["input_size"]))


def timm_training(name: str, jit: Jit) -> Step:
    import timm

    model = jit(timm.create_model(name, num_classes=10, drop_path_rate=0.1))
    images, labels = torch.rand(4, *model.default_cfg["input_size"]), torch.arange(4)
    return training(model, lambda: F.cross_entropy(model(images), labels))


def diffusers_pipeline(scheduler: str, jit: Jit) -> Step:
    """A conditional U-Net and its scheduler's step are jitted together, and then the autoencoder."""
    import diffusers

    sizes = {"block_out_channels": (32, 64), "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        **sizes,
    ).eval()
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    decode = jit(diffusers.AutoencoderKL(**blocks, **sizes).eval().decode)
    schedule, noise, text = getattr(diffusers, scheduler)(), torch.randn(1, 4, 16, 16), torch.randn(2, 7, 32)

    @jit
    def denoise(latents: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        plain, guided = unet(schedule.scale_model_input(torch.cat([latents] * 2), time), time, text).sample.chunk(2)
        return schedule.step(plain + 3 * (guided - plain), time, latents).prev_sample

    @torch.no_grad()
    def generate() -> torch.Tensor:
        schedule.set_timesteps(6)
        return decode(functools.reduce(denoise, schedule.timesteps, noise)).sample

    return generate


def diffusers_transformer(name: str, jit: Jit) -> Step:
    import diffusers

    sizes = {"in_channels": 4, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4}
    if name == "dit":
        model = diffusers.DiTTransformer2DModel(sample_size=16, **sizes).eval()
        return inference(jit(model), torch.randn(2, 4, 16, 16), torch.tensor([3, 9]), torch.tensor([1, 2]), None, False)
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(num_single_layers=2, **widths, **sizes).eval()
    tokens = torch.randn(1, 64, 4), torch.randn(1, 8, 32), torch.randn(1, 32)
    return inference(jit(model), *tokens, torch.tensor([0.5]), torch.rand(64, 3), torch.rand(8, 3), return_dict=False)


def geometric(name: str, jit: Jit) -> Step:
    """Trains on batches of graphs, whose sizes differ."""
    from torch_geometric import data
    from torch_geometric import nn as layers

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.head = getattr(layers, name)(16, 32, num_layers=2), nn.Linear(32, 3)

        def forward(self, batch: Any) -> torch.Tensor:
            return self.head(layers.global_mean_pool(self.body(batch.x, batch.edge_index), batch.batch))

    def graph(nodes: int) -> Any:
        return data.Data(torch.randn(nodes, 16), torch.randint(nodes, (2, 5 * nodes)), y=torch.randint(3, (1,)))

    model = jit(Classifier())
    batches = [data.Batch.from_data_list([graph(least + extra) for extra in range(16)]) for least in (30, 40, 50)]
    return training(model, lambda: sum(F.cross_entropy(model(batch), batch.y) for batch in batches))


def diffeq(variant: str, jit: Jit) -> Step:
    """Trains a neural ODE, with either its right-hand side or the whole solver jitted."""
    import torchdiffeq

    class Field(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))

        def forward(self, time: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
            return self.net(state**3) * time.cos()

    method, part = variant.split("-")
    field = jit(Field()) if part != "solver" else Field()
    integrate = torchdiffeq.odeint_adjoint if part == "adjoint" else torchdiffeq.odeint
    start, times = torch.randn(64, 2), torch.linspace(0, 1, 6)

    def loss() -> torch.Tensor:
        return integrate(field, start, times, method=method, rtol=1e-5, atol=1e-7).square().mean()

    return training(field, jit(loss) if part == "solver" else loss)


def gaussian_process(name: str, jit: Jit) -> Step:
    """The marginal likelihood of an exact or a variational model, and its gradients."""
    import gpytorch
    from gpytorch import kernels, variational

    class Prior:
        def forward(self, x: torch.Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    class Exact(Prior, gpytorch.models.ExactGP):
        pass

    class Sparse(Prior, gpytorch.models.ApproximateGP):
        def __init__(self, points: torch.Tensor) -> None:
            distribution = variational.CholeskyVariationalDistribution(len(points))
            super().__init__(variational.VariationalStrategy(self, points, distribution))

    x, likelihood = torch.rand(300, 3), gpytorch.likelihoods.GaussianLikelihood()
    y = x.sum(1).sin() + 0.1 * torch.randn(300)
    model = Exact(x, y, likelihood) if name == "exact" else Sparse(x[:32].clone())
    model.mean = gpytorch.means.ConstantMean()
    model.kernel = kernels.ScaleKernel(kernels.RBFKernel() if name == "exact" else kernels.MaternKernel(ard_num_dims=3))
    if name == "exact":
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    else:
        objective = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
    return training(objective, jit(lambda: -objective(model(x), y)))


job(torchvision_classifier, "resnet18", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5", "swin_t")
job(torchvision_dense, "lraspp_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large")
job(torchvision_dense, "fasterrcnn_mobilenet_v3_large_320_fpn")
job(torchvision_transforms, "evaluation", "augmentation")
job(timm_inference, "vit_tiny_patch16_224", "convnextv2_atto", "levit_128s", "mobilevit_xxs", "tf_efficientnet_lite0")
job(timm_training, "test_vit", "test_efficientnet")
job(diffusers_pipeline, "DDIMScheduler", "EulerDiscreteScheduler", "DPMSolverMultistepScheduler")
job(diffusers_transformer, "dit", "flux")
job(geometric, "GCN", "GraphSAGE", "GAT", "GIN")
job(diffeq, "dopri5-field", "dopri5-adjoint", "rk4-solver", "dopri5-solver")
job(gaussian_process, "exact", "variational")


def assert_close(actual: Any, expected: Any) -> None:
    """Errors are measured against the largest value, as those of deep networks must be."""
    for ours, eagers in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-3 * float(eagers.abs().max()))


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def check(rounds: int, make: Callable[[Jit], Step], jit: Jit) -> str | None:
    def seeded(function: Callable[..., Any], seed: int, *args: Any) -> Any:
        torch.manual_seed(seed)
        return function(*args)

    eager, ours = seeded(make, 0, lambda target: target), seeded(make, 0, jit)
    for seed in range(3):
        assert_close(seeded(ours, seed), seeded(eager, seed))
    ratios = sorted(seeded(seconds, seed % 3, eager) / seeded(seconds, seed % 3, ours) for seed in range(rounds))
    return f"{ratios[rounds // 2]:.2f} times eager's speed" if rounds else None


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="of timing")
    options = parser.parse_args()
    sys.exit(run_jobs(JOBS, functools.partial(check, options.rounds), options))
