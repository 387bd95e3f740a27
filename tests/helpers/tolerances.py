"""How far a result may be from eager's, as a share of the size of the values."""

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCES |= {torch.complex128: TOLERANCES[torch.float64], torch.complex64: TOLERANCES[torch.float32]}
