{
  "model": {
    "source": "counted.py:Net",
    "weights": "weights.safetensors"
  },
  "data": {
    "source": "data.npz"
  },
  "budget": {
    "flops": 0.6,
    "nonzeros": 0.25,
    "bytes": 0.3
  },
  "task": {
    "score": "counted.py:Confidence",
    "higher_is_better": true,
    "is_share": true
  },
  "samples": {
    "calibration": 64,
    "screening": 12,
    "reward": 64
  },
  "search": {
    "agent": "random",
    "episodes": 6,
    "lag": 2,
    "shortlist": 2,
    "finalists": 1,
    "ddpg": {
      "noise": 0.4,
      "warmup_episodes": 2,
      "hidden": 16,
      "actor_lr": 0.02,
      "critic_lr": 0.02
    }
  },
  "workers": {
    "count": 1,
    "gpus_per_worker": 0
  },
  "export": {
    "formats": []
  },
  "compress": [
    "channels",
    "sparsity",
    "bits"
  ],
  "finetune": {
    "steps": 12,
    "checkpoint_every": 4,
    "batch_size": 16,
    "keep": "last"
  }
}
