apiVersion: v2
name: llama-pretrain
description: Megatron-Bridge and NeMo training on GKE, as a JobSet queued by Kueue
type: application
version: 0.1.0
appVersion: "26.06.01"
keywords: [megatron, nemo, gke, jobset, kueue]
dependencies:
  - {name: resolver, version: 0.1.0}
  - {name: runtime, version: 0.1.0}
