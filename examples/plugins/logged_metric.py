"""Logs the root mean square of the final norm's weights after each step. It is in the report as `final norm rms`.

pilothouse deploy RECIPE --set-file training.plugin=examples/plugins/logged_metric.py
"""

from megatron.bridge.training.callbacks import Callback
from pilothouse_plugin import log


class FinalNorm(Callback):
    def on_train_step_end(self, context):
        for chunk in context.model:  # only the last stage of a pipeline finds one
            for name, weight in chunk.named_parameters():
                if name.endswith("decoder.final_layernorm.weight"):
                    log("final norm rms", weight.float().square().mean().sqrt())


callbacks = [FinalNorm()]
