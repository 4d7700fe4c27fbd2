#!/usr/bin/env bash
# The default workload_launcher. The pod's supervisor runs it once per node, with the overrides as its arguments
# and the trainer's environment already set.
set -euo pipefail

# Each rank starts as `pilothouse_pod rank`, which binds it to its NUMA node and then becomes the engine's trainer:
# by default Megatron-Bridge's scripts/performance/run_script.py, from the image.
# `pilothouse command RECIPE` prints that command line.
exec torchrun \
  --nnodes "${NNODES}" \
  --nproc-per-node "${GPUS_PER_NODE}" \
  --node-rank "${JOB_COMPLETION_INDEX}" \
  --rdzv-id "${JOB_IDENTIFIER}" \
  --master-addr "${MASTER_ADDR}" \
  --master-port "${MASTER_PORT}" \
  --no-python -- python3 "${PILOTHOUSE_RUNTIME}" rank "$@"
