"""What runs beside Megatron-Bridge: our entry around its scripts, and the stages before and after training."""
