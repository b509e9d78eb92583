ring:
  enable: true
  compression: int4
  algorithm: ring
  overlap: true
  buffer_size: null
  streams: 2
  error_feedback: true
  timeout: 1800.0
  bucket_mb: 2.0
amp:
  enable: true
  dtype: float16
  level: o2
  init_loss_scaling: 32768.0
  use_dynamic_loss_scaling: true
  incr_every_n_steps: 1000
  incr_ratio: 2.0
  decr_every_n_nan_or_inf: 2
  consecutive_overflows: false
  decr_ratio: 0.5
  min_loss_scaling: 1.0
  max_loss_scaling: 16777216.0
  max_consecutive_skips: 50
  custom_white_list: []
  custom_black_list:
  - exp
  custom_black_varnames: []
  use_fp16_guard: false
  use_bf16_guard: false
elasticity:
  enabled: true
  global_batch_size: 96
  max_train_batch_size: null
  micro_batch_sizes:
  - 4
  - 8
  min_gpus: 1
  max_gpus: 10000
  samples_per_item: 1
  allow_uneven: false
  shares:
  - 3.0
  - 1.0
  recover_oom: true
  version: null
  prefer_larger_batch: true
  num_gpus_per_node: 1
  model_parallel_size: 1
  min_time: 0
  ignore_non_elastic_batch_info: false
gradient_merge:
  enable: false
  k_steps: 4
  avg: true
recompute:
  enable: true
  checkpoints:
  - blocks.*
sharding:
  enable: true
  stage: 2
  degree: 8
  partition_algor: greedy_even
  param_compression: int8
  enable_overlap: false
  param_comm_stream_num: 1
  grad_comm_stream_num: 1
  param_bucket_size_numel: 1
  grad_bucket_size_numel: 1
  segment_broadcast_MB: 32.0
  enable_hierarchical_comm: false
  enable_tuning: false
  tuning_range:
  - 1
  - 2
offload:
  enable: true
  frozen: true
  resident_gib:
  - 2.0
  - 0.5
local_steps:
  enable: false
  every: 12
  outer_lr: 0.5
  outer_momentum: 0.7
  overlap_steps: 2
qat:
  enable: false
  weight_bits: 4
  activation_bits: 8
  channel_wise_abs_max: true
  not_quant_pattern:
  - skip_quant
  algo: null
tuning:
  enable: false
  profile_start_step: 1
  profile_end_step: 3
  run_after_tuning: true
  debug: false
report:
  enable: false
  path: report.html
