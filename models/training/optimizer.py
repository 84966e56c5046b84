"""The optimizer, and the moving average of the weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from models.device import has_fast_bfloat16
from models.optimization import OptimizationConfig

_MIN_MUON_DIMENSION = 48  # narrower matrices are input or output layers
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize `matrices` (batch, rows, columns) by Newton-Schulz iteration."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    dtype = torch.bfloat16 if has_fast_bfloat16(matrices.device) else torch.float32
    result = (matrices.mT if is_tall else matrices).to(dtype)
    result = result / result.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), result, beta=3.4445)
    return result.mT if is_tall else result


class MuonAdamW(torch.optim.Optimizer):
    """Muon for hidden weight matrices and AdamW for the rest. Small models converge faster than with AdamW alone.

    `torch.optim.Muon` rejects convolution kernels and requires bfloat16, which many CPUs only emulate.

    Each Muon group has matrices of one shape and is updated as a batch; its stacked momentum is in the state of its
    first parameter. All state is allocated in the constructor, so that a resumed run can copy into it.
    """

    def __init__(self, model: nn.Module, config: OptimizationConfig) -> None:
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        factors = config.learning_rate_factors
        muon_groups: dict[tuple[torch.Size, float], list[Tensor]] = defaultdict(list)
        adamw_parameters = []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            is_hidden_matrix = parameter.ndim > 1 and min(parameter.flatten(1).shape) >= _MIN_MUON_DIMENSION
            if config.use_muon and is_hidden_matrix and parameter not in embeddings:
                factor = next((factor for suffix, factor in factors if name.endswith(suffix)), 1)
                muon_groups[parameter.shape, factor].append(parameter)
            else:
                adamw_parameters.append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": adamw_parameters, "beta2": 0.99 if config.use_muon else 0.999},
            *({"params": matrices, "lr_factor": factor} for (_, factor), matrices in muon_groups.items()),
        ]
        super().__init__(groups, {"lr": config.learning_rate, "weight_decay": config.weight_decay, "fused": True})
        for parameter in adamw_parameters:
            self.state[parameter] = {
                "step": parameter.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        for matrices in muon_groups.values():
            self.state[matrices[0]]["momentum"] = torch.stack(matrices).detach().flatten(2).zero_()

    @override
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        adamw_group, *muon_groups = self.param_groups
        self._step_adamw(adamw_group)
        for group in muon_groups:
            self._step_muon(group)

    def _step_adamw(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            amsgrad=False,
            beta1=0.9,
            beta2=group["beta2"],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _step_muon(self, group: dict[str, Any]) -> None:
        matrices = group["params"]
        gradients = torch.stack(
            [torch.zeros_like(matrix) if matrix.grad is None else matrix.grad for matrix in matrices]
        ).flatten(2)
        momentum = self.state[matrices[0]]["momentum"].lerp_(gradients, 1 - _MUON_MOMENTUM)
        updates = _orthogonalize(gradients.lerp_(momentum, _MUON_MOMENTUM)).float() * group["lr_factor"]
        scale = 0.2 * max(updates.shape[1:]) ** 0.5  # matches the RMS of an AdamW update
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, updates.reshape(-1, *matrices[0].shape).unbind(), alpha=-group["lr"] * scale)


class ExponentialMovingAverage:
    """A moving average of `parameters`. With a `decay` of 0 it stores nothing, and its methods have no effect."""

    def __init__(self, parameters: Sequence[Tensor], decay: float) -> None:
        self._decay = decay
        self._parameters = [parameter.data for parameter in parameters] if decay else []
        self.averages = [parameter.clone() for parameter in self._parameters]

    def update(self, step: int) -> None:
        """Add the current parameters. The decay warms up with `step`, or a short run would keep its initial weights."""
        if self.averages:
            torch._foreach_lerp_(self.averages, self._parameters, 1 - min(self._decay, step / (step + 9)))

    @contextmanager
    def swap_parameters(self) -> Iterator[None]:
        """Give the parameters their averaged values within this context."""
        self._swap_values()
        try:
            yield
        finally:
            self._swap_values()

    def _swap_values(self) -> None:
        for parameter, average in zip(self._parameters, self.averages, strict=True):
            original = parameter.clone()
            parameter.copy_(average)
            average.copy_(original)
