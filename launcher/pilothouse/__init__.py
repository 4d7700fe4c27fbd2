"""Plan, deploy, watch and report on Megatron-Bridge and NeMo training runs on GKE."""

import pilothouse_pod  # noqa: F401  (it makes the import paths of earlier releases work)

__version__ = "0.1.0"
