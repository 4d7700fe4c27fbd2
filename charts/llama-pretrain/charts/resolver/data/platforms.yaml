# Machine types. Sources: GoogleCloudPlatform/cluster-toolkit examples (labels, taints, networks),
# NVIDIA/dgxc-benchmarking (memory, dense peak TFLOP/s), AI-Hypercomputer/gpu-recipes (H200 peaks, NUMA layout).
#
# gpu: the name under which NVIDIA files presets and published results.
# linkGbPerS: gigabytes a second for one GPU in one direction, from the data sheets: NVLink, its share of the NICs,
#   the host's memory and its own. An H200's own counts as an H100's, since all measured runs were on those.
# hostMemoryGb: a node's, from Google's table of accelerator-optimized machines.
# privileged: pods need it in every network mode.
# nodesPerRack: nodes in one NVLink domain. networkModes: the first is the default.
# plugin: a record of plugins.yaml, whose image is gibImage or tcpxoImage.
# passMarkGbPerS: the least bus bandwidth of an all-gather on two nodes, with NVLink between them off. From
#   GoogleCloudPlatform/cluster-health-scanner, deploy/helm/health_checks/nccl_healthcheck/.
# capacityTypes: those of capacity.yaml that Google offers.
a3mega:
  aliases: [a3m, a3megagpu8g, h100mega, h100mega80gb]
  gpu: h100
  gpuName: H100
  generation: hopper
  linkGbPerS: {nvlink: 450, rdma: 25, host: 50, hbm: 3350}
  hostMemoryGb: 1872
  passMarkGbPerS: 150
  accelerator: nvidia-h100-mega-80gb
  arch: amd64
  gpusPerNode: 8
  memoryGb: 80
  peakTflops: {bf16: 989, fp8: 1979}
  ranksPerNumaNode: 4
  nodesPerRack: 1
  rdmaNics: 8
  # Google's guides create the networks. Cluster Toolkit's GKE 1.32 is too old to write a bucket from the host network.
  networkModes: [multinic, host]
  capacityTypes: [reservation, spot, flex-start]
  plugin: tcpxo
  tcpxoImage: us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/nccl-plugin-gpudirecttcpx-dev:v1.0.15
a3ultra:
  aliases: [h200, h100, a3u, a3ultragpu8g]
  gpu: h100
  gpuName: H200
  generation: hopper
  linkGbPerS: {nvlink: 450, rdma: 50, host: 50, hbm: 3350}
  hostMemoryGb: 2952
  passMarkGbPerS: 250
  accelerator: nvidia-h200-141gb
  arch: amd64
  gpusPerNode: 8
  memoryGb: 141
  peakTflops: {bf16: 989, fp8: 1978}
  ranksPerNumaNode: 4
  nodesPerRack: 1
  rdmaNics: 8
  networkModes: [host, multinic, dra]
  capacityTypes: [reservation, spot, flex-start]
  plugin: gib
  gibImage: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib:v1.1.2
  tunerConfig: /usr/local/gib/configs/tuner_config_a3u.txtpb
a4:
  aliases: [b200, a4highgpu8g]
  gpu: b200
  gpuName: B200
  generation: blackwell
  linkGbPerS: {nvlink: 900, rdma: 50, host: 50, hbm: 8000}
  hostMemoryGb: 3968
  passMarkGbPerS: 250
  accelerator: nvidia-b200
  arch: amd64
  gpusPerNode: 8
  memoryGb: 180
  peakTflops: {bf16: 2250, fp8: 4500, fp4: 9000}
  ranksPerNumaNode: 4
  nodesPerRack: 1
  rdmaNics: 8
  networkModes: [host, multinic, dra]
  capacityTypes: [reservation, spot, flex-start]
  plugin: gib
  gibImage: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib:v1.1.2
  tunerConfig: /usr/local/gib/configs/tuner_config_a4.txtpb
a4x:
  aliases: [gb200, a4xhighgpu4g]
  gpu: gb200
  gpuName: GB200
  generation: blackwell
  linkGbPerS: {nvlink: 900, rdma: 50, host: 225, hbm: 8000}
  hostMemoryGb: 884
  passMarkGbPerS: 160
  accelerator: nvidia-gb200
  arch: arm64
  gpusPerNode: 4
  memoryGb: 186
  peakTflops: {bf16: 2450, fp8: 4900, fp4: 9800}
  ranksPerNumaNode: 2
  nodesPerRack: 18
  rdmaNics: 4
  networkModes: [host, multinic, dra]
  capacityTypes: [reservation]
  # Google's published 405B run set these after the plugin's script.
  tuningOverScript: [NCCL_GRAPH_REGISTER, NCCL_NVLS_ENABLE, NCCL_P2P_NET_CHUNKSIZE]
  plugin: gib
  # The 26.06 image needs the NCCL 2.30 of this release; v1.1.0 brings 2.28.
  gibImage: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib-arm64:v1.1.2
  tunerConfig: /usr/local/gib/configs/tuner_config_a4.txtpb
a4x-max:
  aliases: [gb300, a4xmaxgpu4gmetal]
  gpu: gb300
  gpuName: GB300
  generation: blackwell
  linkGbPerS: {nvlink: 900, rdma: 100, host: 225, hbm: 8000}
  hostMemoryGb: 960
  accelerator: nvidia-gb300
  arch: arm64
  gpusPerNode: 4
  memoryGb: 279
  peakTflops: {bf16: 2450, fp8: 4900, fp4: 14700}
  ranksPerNumaNode: 2
  nodesPerRack: 18
  rdmaNics: 8
  networkModes: [dra, host]
  privileged: true
  capacityTypes: [reservation]
  plugin: gib
  gibImage: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib-arm64:v1.1.2
# The workstation, for `pilothouse run`. A "GPU" is one rank, on a CPU unless real GPUs are visible.
# It is planned as an H100.
local:
  aliases: [cpu]
  gpu: h100
  gpuName: local
  generation: hopper
  linkGbPerS: {nvlink: 450, rdma: 50}
  gpusPerNode: 2
  nodesPerRack: 1
  networkModes: [none]
