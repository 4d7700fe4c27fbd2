"""The state of a run, and one optimizer step."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.engines.smoke.data import IGNORED, Dataset, held_out_sample
from pilothouse_pod.engines.smoke.logs import StepResult
from pilothouse_pod.engines.smoke.parallel import World, build_model, build_schedule

_MAX_GRAD_NORM = 1.0


def learning_rate(config: Config, step: int) -> float:
    step -= config.begin_iter
    if step <= config.warmup_iters:
        return config.lr * step / config.warmup_iters
    if config.decay_iters is None:
        return config.lr
    if step >= config.decay_iters:
        return config.min_lr
    falling = config.wsd_decay_iters if config.decay_style == "WSD" else None
    left = min(1.0, (config.decay_iters - step) / (falling or config.decay_iters - config.warmup_iters))
    if config.decay_style == "cosine":
        left = (1 + math.cos(math.pi * (step - config.warmup_iters) / (config.decay_iters - config.warmup_iters))) / 2
    return config.min_lr + (config.lr - config.min_lr) * left


class Trainer:
    def __init__(self, config: Config, world: World, dataset: Dataset, held_out: Dataset | None = None) -> None:
        self.config = config
        self.world = world
        self.step = 0
        self._dataset = dataset
        self._held_out = held_out or partial(held_out_sample, config)
        self._dp = config.data_parallel_size(world.size)
        model = build_model(config, world)
        self._schedule = build_schedule(config, world, model)
        self._parameters = dict(model.named_parameters())
        self._trained = {name: weight for name, weight in self._parameters.items() if weight.requires_grad}
        # foreach kernels refuse a mix of plain tensors and DTensors on different meshes.
        # The large epsilon keeps rounding noise in tiny gradients from setting layouts apart.
        self._optimizer = torch.optim.Adam(self._trained.values(), betas=(0.9, 0.95), eps=1e-6, foreach=False)
        # Adam would create these at its first step, too late to load a checkpoint into them.
        for weight in self._trained.values():
            self._optimizer.state[weight] = {
                "step": torch.tensor(0.0),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def weights(self) -> dict[str, Tensor]:
        """This rank's live tensors, under names that no layout changes."""
        return {f"model.{name}": weight.detach() for name, weight in self._parameters.items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{name}.{part}": tensor
            for name, weight in self._trained.items()
            for part, tensor in self._optimizer.state[weight].items()
        }

    def train_step(self) -> StepResult:
        config, started = self.config, time.perf_counter()
        time.sleep(config.step_delay_s)
        self.step += 1
        loss, tokens = self._run_batch(self._schedule.step, self._dataset, self.step)
        gradients = [weight.grad for weight in self._trained.values() if weight.grad is not None]
        squares = sum(self._share_of_squared_norm(gradient) for gradient in gradients)
        loss, tokens, squares = self.world.total(loss, tokens, squares)
        # The loss was summed over tokens, and FSDP averaged its gradient over replicas.
        scale = self._dp / tokens
        grad_norm = math.sqrt(squares) * scale
        lr = learning_rate(config, self.step)
        if math.isfinite(grad_norm):
            for gradient in gradients:
                gradient.mul_(scale / max(1.0, grad_norm / _MAX_GRAD_NORM))
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        time_s = time.perf_counter() - started
        return StepResult(step=self.step, time_s=time_s, lr=lr, loss=loss / tokens, grad_norm=grad_norm)

    def validation_loss(self) -> float:
        with torch.no_grad():
            batches = [
                self._run_batch(self._schedule.eval, self._held_out, 1 + n) for n in range(self.config.eval_iters)
            ]
        loss, tokens = self.world.total(*map(sum, zip(*batches, strict=True)))
        return loss / tokens

    def _run_batch(self, run_schedule: Callable[..., object], dataset: Dataset, batch: int) -> tuple[float, float]:
        """Returns the replica's summed loss and token count on one of its ranks, and zeros on the rest."""
        rank_in = self.world.mesh.get_local_rank
        indices = range(rank_in("dp"), self.config.global_batch, self._dp)
        samples = torch.tensor([dataset(batch, index) for index in indices], device=self.world.device)
        inputs, targets, *examples = samples.transpose(0, 1).contiguous()
        losses: list[Tensor] = []
        packed = {"examples": examples[0]} if examples else {}
        stage_inputs = [inputs] if rank_in("pp") == 0 else []
        run_schedule(*stage_inputs, target=targets, losses=losses, **packed)
        if not losses or rank_in("tp") > 0:
            return 0, 0
        return sum(loss.item() for loss in losses), int((targets != IGNORED).sum())

    def _share_of_squared_norm(self, gradient: Tensor) -> float:
        copies = self.config.tp * self._dp
        if isinstance(gradient, DTensor):
            copies //= gradient.device_mesh.size()
            gradient = gradient.to_local()
        return gradient.double().square().sum().item() / copies
