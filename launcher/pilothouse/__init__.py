"""Plan, deploy, watch and report on Megatron-Bridge and NeMo training runs on GKE."""

__version__ = "0.1.0"
