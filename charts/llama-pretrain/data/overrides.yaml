# What each engine does with a word of workload.arguments.
#
# sets:    override key -> the setting under `training` that it changes. The chart reads the value, so the checks,
#          the environment and the flags all agree with it. `model.` settings change the model's shape.
# refuses: key pattern -> why, for overrides that the trainer would drop or not know.
# only:    the trainer's complete list of other keys, where it is short enough to keep.
bridge:
  sets: &bridge_sets
    model.tensor_model_parallel_size: parallelism.tp
    model.pipeline_model_parallel_size: parallelism.pp
    model.context_parallel_size: parallelism.cp
    model.virtual_pipeline_model_parallel_size: parallelism.vp
    model.expert_model_parallel_size: parallelism.ep
    model.expert_tensor_parallel_size: parallelism.etp
    model.sequence_parallel: parallelism.sequence
    model.pipeline_model_parallel_layout: parallelism.layout
    model.seq_length: sequenceLength
    dataset.sequence_length: sequenceLength
    dataset.seq_length: sequenceLength
    train.train_iters: steps
    train.eval_interval: validation.interval
    train.eval_iters: validation.batches
    validation.eval_interval: validation.interval
    validation.eval_iters: validation.batches
    logger.log_interval: logInterval
    train.global_batch_size: globalBatchSize
    train.micro_batch_size: microBatchSize
    model.cuda_graph_impl: cudaGraphs
    model.cuda_graph_scope: cudaGraphScope
    ddp.use_megatron_fsdp: fsdp
    ddp.nccl_ub: userBuffers
    dist.use_sharp: sharp
    model.recompute_num_layers: recompute.layers
    model.recompute_modules: recompute.modules
    model.cpu_offloading_num_layers: offloadLayers
    model.moe_flex_dispatcher_backend: moe.dispatcher
    comm_overlap.overlap_moe_expert_parallel_comm: moe.overlap
    checkpoint.save: checkpoint.folder
    checkpoint.load: checkpoint.loadFrom
    checkpoint.save_interval: checkpoint.interval
    checkpoint.most_recent_k: checkpoint.keep
    checkpoint.async_save: checkpoint.async
    checkpoint.ckpt_step: checkpoint.step
    checkpoint.pretrained_checkpoint: checkpoint.pretrained
    model.num_layers: model.layers
    model.hidden_size: model.hidden
    model.ffn_hidden_size: model.ffn
    model.num_attention_heads: model.heads
    model.num_query_groups: model.kvGroups
    model.kv_channels: model.headDim
    model.vocab_size: model.vocab
    model.num_moe_experts: model.experts
    model.moe_router_topk: model.topk
    model.moe_ffn_hidden_size: model.expertFfn
  refuses:
    '^dataset\.(blend|blend_per_split|data_path|dataset_root|path_to_cache)$': the chart checks and mounts the data; use training.data or training.validation.paths
    '^train\.(rampup_batch_size|step_batch_size_schedule)$': Megatron-Bridge has no working ramp of the batch; change training.globalBatchSize with `pilothouse update`
    # Of the settings in Megatron-Bridge v0.5.1 and v0.6.0, these are the others that no code reads.
    '^checkpoint\.(verify_integrity|auto_detect_ckpt_format|async_ckpt_use_cpu_shm|ckpt_fully_parallel_\w+|ckpt_load_validate_sharding_integrity|ckpt_convert_update_\w+|dist_ckpt_save_pre_mcore_014|save_\w+_interval|use_\w+_from_checkpoint_args)$': &unread Megatron-Bridge accepts it, and never reads it; remove it
    '^(train\.(exit_signal_handler_for_training|gpu_sniff_test_interval)|validation\.validation_set_names|tokenizer\.vocab_extra_ids)$': *unread
    '^(model\.(moe_token_dropping|mtp_enabled|use_inference_optimized_layers)|mixed_precision\.autocast_enabled|ddp\.use_custom_fsdp|dist\.local_rank|logger\.log_(device_memory_used|memory_interval))$': *unread
    '^(train\.train|scheduler\.lr_\w+)_samples$': it counts samples, which conflicts with training.steps; divide it by the global batch size, and set training.steps, training.warmupSteps or scheduler.lr_decay_iters
    '^trainer\.max_steps$': that is a NeMo 2 key; use train.train_iters or training.steps
    '^trainer\.(num_nodes|devices)$': that is a NeMo 2 key; use workload.gpus
    '^trainer\.strategy\.': that is a NeMo 2 key; write model. in place of trainer.strategy., or use training.parallelism
    '^trainer\.(val_check_interval|limit_val_batches)$': that is a NeMo 2 key; use training.validation
    '^data\.global_batch_size$': that is a NeMo 2 key; use train.global_batch_size or training.globalBatchSize
    '^data\.micro_batch_size$': that is a NeMo 2 key; use train.micro_batch_size or training.microBatchSize
    '^data\.seq_length$': that is a NeMo 2 key; use model.seq_length or training.sequenceLength
    '^model\.config\.': that is a NeMo 2 key; write model. in place of model.config.
    '^(trainer|data|optim|log|resume|exp_manager)\.': that is a NeMo 2 key; Megatron-Bridge's sections are train, model, optimizer, scheduler, logger and checkpoint
  sections: [checkpoint, comm_overlap, dataset, ddp, dist, env_vars, ft, inprocess_restart, logger, mixed_precision, model,
             nvrx_straggler, optimizer, optimizer_config_override_provider, peft, profiling, rerun_state_machine, rng,
             scheduler, straggler, tensor_inspect, tokenizer, train, validation]
  # run_script.py flags that work and have no value of ours.
  passedFlags: --use_tokendrop --first_k_dense_replace --optimizer_type
  # What to use instead -> flags that are inert, or that would change the run behind the checks' back.
  replacedFlags:
    training.model: -m --model_family_name -mr --model_recipe_name
    workload.gpus: -ng --num_gpus -gn --gpus_per_node
    platform: -g --gpu
    training.precision: -c --compute_dtype
    training.variant: -cv --config_variant
    training.task: --task
    training.steps: -ms --max_steps
    training.globalBatchSize: -gb --global_batch_size
    training.microBatchSize: -mb --micro_batch_size
    training.sequenceLength: -sl --seq_length
    training.dryRun: -d --dryrun
    training.parallelism: -tp --tensor_model_parallel_size -pp --pipeline_model_parallel_size -cp --context_parallel_size -vp
      --virtual_pipeline_model_parallel_size -ep --expert_model_parallel_size -et --expert_tensor_parallel_size
      --pipeline_model_parallel_layout
    training.learningRate: --lr
    training.minLearningRate: --min_lr
    training.warmupSteps: --warmup_iters
    training.checkpoint: --pretrained_checkpoint --save_dir --load_dir --save_interval --most_recent_k
    training.data: --data --dataset_paths --index_mapping_dir --tokenizer_type --tokenizer_model --vocab_size --c4_root
      --c4_train_shards
    training.finetune: --dataset_root
    training.fsdp: --use_megatron_fsdp
    training.userBuffers: --nccl_ub
    training.cudaGraphs: --cuda_graph_impl
    training.cudaGraphScope: --cuda_graph_scope
    training.recompute: -rl --recompute_num_layers --recompute_modules
    training.offloadLayers: -ol --activation_offload_layers
    training.deterministic: --deterministic
    training.moe: --moe_a2a_overlap --moe_flex_dispatcher_backend
    training.profile: -en --enable_nsys -pyp --pytorch_profiler --profiling_start_step --profiling_stop_step -mh
      --record_memory_history --profiling_ranks
    training.wandb: -wdk --wandb_key -wdp --wandb_project_name -wde --wandb_entity_name -wdj --wandb_experiment_name -wds
      --wandb_save_dir
    workload.hfTokenSecret: -hf --hf_token
    workload.envs: -E --env -ce --custom_env_vars --offline -nh --nemo_home
    workload.timeLimit: -t --time_limit
    workload.image: -i --container_image
    artifacts.bucket: -l --log_dir
    the override model.num_layers=N: --num_layers
    the override model.hidden_size=N: --hidden_size
    the override model.num_moe_experts=N: --num_moe_experts
    resilience.startupTimeout: --distributed_timeout_minutes
    the override logger.save_config_filepath=PATH: --save_config_filepath
  inertFlags: --domain --use_recipes --detach --max_retries --dataset_name --packed_sequence --head_only
    --diffusion_dataset_path -a --account -p --partition -cm --custom_mounts -cs --custom_srun_args -cb
    --custom_bash_cmds --gres --additional_slurm_params --packager --enable_pct_binding --kubeflow_namespace --csp
    --kubeflow_workdir_pvc --kubeflow_workdir_pvc_path --kubeflow_workdir_local_path --kubeflow_image_pull_secrets
    --kubeflow_volumes_json --kubeflow_volume_mounts_json --kubeflow_tolerations_json --kubeflow_affinity_json
    --kubeflow_env_list_json --kubeflow_extra_resource_requests_json --kubeflow_extra_resource_limits_json
    --kubeflow_pod_spec_overrides_json --kubeflow_pod_annotations_json --kubeflow_container_kwargs_json
    --kubeflow_labels_json -vb --enable_vboost -lgc --lock_gpu_freq --export_nsys_sqlite --profiling_gpu_metrics
    --nsys_trace --nsys_extra_args --dump_env --list_config_variants --is_long_convergence_run
    --retry_on_testing_failure --golden_values_path --timing_threshold --skip_first_percent_time
    --correlation_threshold --high_loss_tolerance --medium_loss_tolerance --low_loss_tolerance
    --final_loss_tolerance --max_outlier_ratio --outlier_threshold --skip_first_percent_loss --memory_threshold
    --eval_time_start_step --eval_time_end_step --preempt_time -lmc --peak_mem_clk

smoke:
  sets: *bridge_sets
  only: [checkpoint.async_save, checkpoint.load, checkpoint.most_recent_k, checkpoint.pretrained_checkpoint, checkpoint.save,
         checkpoint.save_delay_s, checkpoint.save_interval, dataset.root, dist.distributed_timeout_minutes, logger.note,
         mixed_precision, model.ffn_hidden_size, model.hidden_size, model.num_attention_heads, model.num_layers,
         model.num_query_groups, model.pipeline_model_parallel_size, model.seq_length, model.tensor_model_parallel_size,
         model.vocab_size, optimizer.lr, optimizer.min_lr, rng.seed, scheduler.lr_decay_iters, scheduler.lr_warmup_iters,
         train.exit_interval, train.exit_signal_handler, train.global_batch_size, train.micro_batch_size,
         train.step_delay_s, train.task, train.train_iters, validation.eval_interval, validation.eval_iters]

nemo2:
  sets:
    trainer.strategy.tensor_model_parallel_size: parallelism.tp
    trainer.strategy.pipeline_model_parallel_size: parallelism.pp
    trainer.strategy.context_parallel_size: parallelism.cp
    trainer.strategy.virtual_pipeline_model_parallel_size: parallelism.vp
    trainer.strategy.expert_model_parallel_size: parallelism.ep
    trainer.strategy.expert_tensor_parallel_size: parallelism.etp
    trainer.strategy.sequence_parallel: parallelism.sequence
    trainer.strategy.use_sharp: sharp
    trainer.max_steps: steps
    data.global_batch_size: globalBatchSize
    data.micro_batch_size: microBatchSize
    data.seq_length: sequenceLength
    model.config.num_layers: model.layers
    model.config.seq_length: sequenceLength
    trainer.strategy.pipeline_model_parallel_layout: parallelism.layout
    trainer.strategy.ddp.nccl_ub: userBuffers
    model.config.enable_cuda_graph: cudaGraphs
    model.config.recompute_num_layers: recompute.layers
    model.config.recompute_modules: recompute.modules
    model.config.cpu_offloading_num_layers: offloadLayers
    log.ckpt.dirpath: checkpoint.folder
    log.ckpt.every_n_train_steps: checkpoint.interval
    log.ckpt.save_top_k: checkpoint.keep
    resume.resume_from_directory: checkpoint.loadFrom
    resume.restore_config.path: checkpoint.pretrained
    model.config.hidden_size: model.hidden
    model.config.ffn_hidden_size: model.ffn
    model.config.num_attention_heads: model.heads
    model.config.num_query_groups: model.kvGroups
    model.config.kv_channels: model.headDim
    model.config.num_moe_experts: model.experts
    model.config.moe_router_topk: model.topk
    model.config.moe_ffn_hidden_size: model.expertFfn
  refuses:
    '^trainer\.(num_nodes|devices)$': the pods decide it; use workload.gpus
    '^trainer\.strategy\.fsdp$': use training.fsdp, which also changes the checks and the environment
    '^trainer\.strategy\.ckpt_async_save$': saves are synchronous, so that one on SIGTERM is whole when the trainer exits
    '^model\.config\.(\w+_parallel_size|sequence_parallel|pipeline_model_parallel_layout)$': NeMo copies it from trainer.strategy; write trainer.strategy. in place of model.config.
    '^model\.config\.(fp8\w*|bf16|fp16|params_dtype)$': NeMo copies it from trainer.plugins; use training.precision, or write trainer.plugins. in place of model.config.
    '^model\.config\.tp_comm_overlap$': a callback overwrites it; use trainer.callbacks.MegatronCommOverlapCallback.tp_comm_overlap
    '^data\.(dataset_root|paths)$': use training.finetune.folder or training.data.paths
    '^model\.(\w+_parallel_size|seq_length|num_layers|hidden_size)$': that is a Megatron-Bridge key; NeMo 2 has trainer.strategy and model.config
    '^train\.': that is a Megatron-Bridge key; NeMo 2 has trainer.max_steps, data.global_batch_size and data.micro_batch_size
