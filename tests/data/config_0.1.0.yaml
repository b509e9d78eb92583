ring:
  enable: true
  compression: int4
  overlap: true
  buffer_size: null
  streams: 2
  error_feedback: false
  timeout: 1800.0
amp:
  enable: false
  dtype: float16
  init_loss_scaling: 32768.0
  use_dynamic_loss_scaling: true
  incr_every_n_steps: 1000
  incr_ratio: 2.0
  decr_every_n_nan_or_inf: 2
  decr_ratio: 0.8
  min_loss_scaling: 1.0
  max_loss_scaling: 16777216.0
  max_consecutive_skips: 50
elasticity:
  enabled: false
  global_batch_size: null
  max_train_batch_size: null
  micro_batch_sizes: null
  min_gpus: 1
  max_gpus: 10000
  samples_per_item: 1
  allow_uneven: false
  version: null
  prefer_larger_batch: true
  num_gpus_per_node: 1
  model_parallel_size: 1
  min_time: 0
  ignore_non_elastic_batch_info: false
gradient_merge:
  enable: false
  k_steps: 1
  avg: true
