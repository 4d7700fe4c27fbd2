"""The learning rate and the batch that suit a model, by published results. docs/train/defaults.md has the sources.

`params` are those active for each token, and batches are in tokens.
"""

import math

LAWS = "the lower of DeepSeek's and the OLMo ladder's scaling laws"
LARGEST_BATCH = 2**24  # Llama 3 405B's
FINETUNE_BATCH = 2**17
DPO_PAIRS = 128  # in a batch, however long they are
FEWEST_FINETUNE_STEPS = 50
LORA_RATE = 1e-4
TINY_RATE = 5e-3  # of the smoke engine's own model
DPO_RATE_SHARE = 0.1  # of the rate of the same fine-tune on conversations
_HIGHEST_RATE = 3e-3  # SmolLM2 135M's. The laws were not fitted on anything smaller
_LADDER_PARAMS = 108e6


def pretraining_rate(params: int, tokens: float) -> float:
    deepseek, olmo = 0.3118 * (6 * params * tokens) ** -0.125, 0.00235 * (params / _LADDER_PARAMS) ** (-1 / 3)
    return float(min(deepseek, olmo, _HIGHEST_RATE))


def pretraining_batch(params: int, tokens: int, steps: int) -> float:
    """Without `tokens`, the length depends on the batch, so DeepSeek's law is solved for it."""
    power = 0.3271
    deepseek = 0.292 * (6 * params * (tokens or steps)) ** power
    if not tokens:
        deepseek **= 1 / (1 - power)
    return float(min(deepseek, 327_680 * (params / _LADDER_PARAMS) ** (2 / 3), LARGEST_BATCH))


def sft_rate(params: int) -> float:
    return min(1e-5 * math.sqrt(8e9 / params), 2e-5)
