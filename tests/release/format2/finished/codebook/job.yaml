format: 1
name: null
model:
  source: /FIXTURES/project/counted.py:Net
  args: {}
  weights: /FIXTURES/project/weights.safetensors
  original: null
  dtype: auto
  fold: true
  keep: auto
  inherit: true
data:
  source: /FIXTURES/project/data.npz
  args: {}
  mean: null
  std: null
  size: null
  resize: null
  crop: null
  interpolation: null
  channels: null
  layout: auto
  classes: null
  columns: null
  label: null
  tokenizer: null
  length: null
  pack: null
  seed: 0
task:
  score: /FIXTURES/project/counted.py:Confidence
  higher_is_better: true
  is_share: true
  loss: null
  divergence: null
  ignore_label: null
  peak: 1.0
  allow_chance: false
  pooling: auto
compress:
- codebook
channels:
  selector: greedy
  group_steps: 0
  groups_at_once: 1
  min: 0.0
  max: 1.0
  multiple: 1
  bounds: {}
  pins: {}
depth:
  unit: auto
  pins: {}
resolution:
  min: 0.35
  max: 1.0
  multiple: auto
  size: null
  crop: auto
rank:
  min: 0.0
  max: 1.0
  multiple: 1
  bounds: {}
  pins: {}
sparsity:
  min: 0.0
  max: 0.99
  target: null
  allocation: uniform
  by_name: {}
  first_and_last: search
  block:
  - 1
  - 1
  blocks: {}
  pooling: mean
  n_of_m: null
  training: fixed
  gradual:
    initial: 0.0
    begin: 0.1
    end: 0.5
    exponent: 3.0
    first: 0
    last: null
    frequency: 10
    threshold_decay: 0.0
  penalty:
    weight: auto
    begin: 0
    end: 0.5
    settle: 0.7
    lr: auto
  matrices: true
bits:
  min: 2
  max: 8
  first_and_last: auto
  bounds: {}
  pins: {}
  range: auto
  bucket: 256
  feedback: true
  layer_steps: 0
  delay: 0
  fold_norms: false
  matrices: true
  activations: 32
  clip: true
  reduce_range: true
codebook:
  min: 2
  max: 8
  first_and_last: auto
  bounds: {}
  pins: {}
  range: tensor
  bucket: 256
  feedback: true
  layer_steps: 0
  delay: 0
  fold_norms: false
  matrices: true
  start: kmeans
  train: both
budget:
  flops: null
  params: null
  nonzeros: null
  bytes: null
  bitops: null
  latency: null
  bits: 4.0
  score_drop: null
  whole_file: true
latency:
  runtime: onnxruntime
  device: cpu
  batch_size: 1
  threads: 1
  table: null
  multiple: 8
samples:
  calibration: 64
  screening: 12
  reward: 64
  test: auto
  batch_size: 64
repair:
  screening: auto
  final: sequential
  reconstruct: 0
search:
  agent: random
  episodes: 6
  patience: auto
  seed: 0
  reward: accuracy
  tolerance: 0.15
  candidate_steps: 0
  prior: true
  start_from: null
  lag: 2
  shortlist: 2
  finalists: 1
  ddpg:
    preset: dyna
    simulations: null
    gamma: null
    warmup_episodes: 2
    noise: 0.4
    noise_decay: null
    actor_lr: 0.02
    critic_lr: 0.02
    updates_per_episode: null
    batch_size: null
    hidden: 16
    tau: null
    replay_episodes: null
  random:
    noise: null
  cem:
    population: null
    elites: null
    noise: null
    smoothing: null
  tpe:
    reach: null
finetune:
  steps: 0
  epochs: null
  finalist_steps: 300
  time_limit: null
  batch_size: 64
  micro_batches: 1
  workers: 1
  optimizer: nesterov
  lr: auto
  lr_batch: null
  retrain: false
  momentum: 0.9
  weight_decay: 0.0001
  clip: 5.0
  warmup: 0.05
  schedule: cosine
  milestones:
  - 0.5
  - 0.75
  decay: 0.1
  plateau:
    lower_after: null
    stop_after: null
    factor: 0.1
    threshold: 0.0001
  teacher: null
  distill: auto
  label_weight: auto
  temperature: 4.0
  augment:
    pad: 0
    flip: false
    resized_crop: null
  warm_start: null
  freeze_norms: null
  checkpoint_every: 500
  keep: best
  log_every: 10
  monitor:
    every: null
    layers:
    - '*'
    samples: 8
    block: 4
    threshold: null
    interval: 20
    animate: null
    channel: 0
  seed: 0
workers:
  count: 1
  gpus_per_worker: 0.0
  threads: 1
  resources: {}
  start_timeout: 600.0
  work_timeout: 3600.0
  retries: 2
  precision: mixed
  deterministic: false
  offload: auto
time_limit: null
export:
  formats: []
  opset: 18
  batch_size: null
  free_axes: true
  ort_operators: auto
cluster:
  pip: []
  env: {}
  files: []
  paths: []
sweep: null
