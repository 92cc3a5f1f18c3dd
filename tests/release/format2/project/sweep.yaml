{
  "model": {
    "source": "counted.py:Net",
    "weights": "weights.safetensors"
  },
  "data": {
    "source": "data.npz"
  },
  "budget": {},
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
  "sweep": {
    "budget.flops": [
      0.6,
      0.4
    ],
    "concurrent": 1,
    "early_stopping": false,
    "retry_failed": false
  }
}
