# Keys of AI-Hypercomputer/gpu-recipes values files that have no effect here. The schema lets them through,
# and one that is set gets a notice with this advice. The brackets are part of the key in those files.
# "" is the top level.
"":
  gcsVolumes: list the buckets in volumes.gcsMounts
  gcsDownload: mount the bucket with volumes.gcsMounts, and read or copy from there in your launcher
workload:
  arguments[]: write workload.arguments, without the brackets
  defaultArguments[]: write workload.defaultArguments, without the brackets
  nemoConfigOverrides[]: use workload.arguments
  enable_ckpt_load: use training.checkpoint, or pass it to your launcher in workload.envs
  enable_ckpt_write: use training.checkpoint, or pass it to your launcher in workload.envs
  enable_local_ckpt: use training.checkpoint, or pass it to your launcher in workload.envs
  ckpt_write_interval: use training.checkpoint.interval, or pass it to your launcher in workload.envs
  restore_path: use training.checkpoint.loadFrom, or pass it to your launcher in workload.envs
  checkpointsRootDir: use training.checkpoint.folder, or pass it to your launcher in workload.envs
  enable_dataloading: use training.data, or pass it to your launcher in workload.envs
  dataset_path: use training.data.paths, or pass it to your launcher in workload.envs
  token_path: use training.data.tokenizer, or pass it to your launcher in workload.envs
  tokenizerPath: use training.data.tokenizer, or pass it to your launcher in workload.envs
  step_count: use training.steps, or pass it to your launcher in workload.envs
  experimentName: the release name names the run
  experimentRootDir: use artifacts.folder
  torchDistributedTarget: use training.entrypoint or your own launcher
  enableNemoDebug: set the variables you need in workload.envs
network:
  subnetworks[]: write network.subnetworks, without the brackets
