"""Without Transformer Engine's or Apex's Adam, Megatron falls back to torch's, which it cannot resume unaided."""

from typing import Any


def install_if_used() -> None:
    import torch
    from megatron.bridge.training.config import OptimizerConfig
    from megatron.core import optimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    if not optimizer.Adam.__module__.startswith("torch."):
        return
    finalize, state_dict = OptimizerConfig.finalize, DistributedOptimizer.state_dict
    load, set_state = DistributedOptimizer.load_state_dict, DistributedOptimizer._set_main_param_and_optimizer_states

    def finalize_for_torch_adam(config: Any) -> None:
        config.use_precision_aware_optimizer = False
        finalize(config)

    def with_state(self: Any) -> Any:
        """torch's Adam makes its state at the first step, and a resume needs it before."""
        for weight in (weight for group in self.optimizer.param_groups for weight in group["params"]):
            if not self.optimizer.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[weight].update(step=torch.tensor(0.0), **moments)
        return state_dict(self)

    def load_with_a_count_for_each(self: Any, saved: Any) -> None:
        """Core gives all weights one count of steps, which torch's Adam would raise once for each."""
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(float(saved["optimizer"]["param_groups"][0]["step"]))

    DistributedOptimizer.load_state_dict = load_with_a_count_for_each
    DistributedOptimizer._set_main_param_and_optimizer_states = lambda self, weight, tensors: set_state(
        self, weight, {"step": torch.tensor(0.0)} | tensors
    )
    OptimizerConfig.finalize, DistributedOptimizer.state_dict = finalize_for_torch_adam, with_state
