"""Adds a z-loss to the output: COEFFICIENT times the square of the log of the softmax's denominator, for each token.

It keeps the logits from drifting (Chowdhery et al., "PaLM", 2022, section 5). `lm loss` stays the plain
cross-entropy, and the added term is logged as `output z loss`.

    pilothouse deploy RECIPE --set-file training.plugin=examples/plugins/z_loss.py
"""

import torch
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.utils import unwrap_model
from pilothouse_plugin import default_step

COEFFICIENT = 1e-4


def forward_step(state, data_iterator, model):
    gpt = unwrap_model(model)
    # Only the last stage of a pipeline has logits, and DPO's loss is no sum over tokens.
    if not gpt.post_process or getattr(state.cfg, "dpo", None):
        return default_step(state, data_iterator, model)
    kept = {}

    def keep_log_z(module, inputs, output):
        # A copy, since the cross-entropy may overwrite the logits. Each rank has only its part of the vocabulary.
        part = output[0].to(torch.float32, copy=True).logsumexp(-1, keepdim=True)
        kept["log_z"] = gather_from_tensor_model_parallel_region(part).logsumexp(-1).t().contiguous()

    with gpt.output_layer.register_forward_hook(keep_log_z):
        output, lm_loss = default_step(state, data_iterator, model)

    def loss_function(token_losses):
        loss, tokens, figures = lm_loss(token_losses)
        # The same function adds up the z-loss, so prompts and padding are left out of both.
        z_loss, _, z_figures = lm_loss(COEFFICIENT * kept.pop("log_z").square())
        return loss + z_loss, tokens, figures | {"output z loss": z_figures["lm loss"]}

    return output, loss_function
