"""Changes to a rank or a stage that only tests want. PILOTHOUSE_TEST_VARIANTS names them."""

import importlib

from pilothouse.local.standins import nothing


def _as_mxfp8():
    """No such kernel runs. The decoder's matrices only count as MXFP8 in Core's buffers, which work as on a GPU."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def is_quantised(weight):
        return weight.dim() == 2 and not getattr(weight, "is_embedding_or_output_parameter", False)

    buffers.is_float8tensor = buffers.is_mxfp8tensor = is_quantised
    setup = importlib.import_module("megatron.bridge.training.setup")
    build = setup._build_distributed_model

    def build_with_a_shared_buffer(config, *arguments, **keywords):
        config.ddp.fp8_param_gather = True
        config.ddp.reuse_grad_buf_for_mxfp8_param_ag = config.optimizer.reuse_grad_buf_for_mxfp8_param_ag = True
        return build(config, *arguments, **keywords)

    setup._build_distributed_model = build_with_a_shared_buffer


def _without_repaired_saves():
    """It then saves as Pilothouse did before it had them."""
    from pilothouse_pod.engines.bridge import saving

    saving.repair_saves = saving.gather_true_weights = nothing


VARIANTS = {"mxfp8": _as_mxfp8, "unrepaired": _without_repaired_saves}
