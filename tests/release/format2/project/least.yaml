{
  "model": {
    "source": "counted.py:Net",
    "weights": "weights.safetensors"
  },
  "data": {
    "source": "data.npz"
  },
  "budget": {
    "flops": 0.5
  },
  "export": {
    "formats": []
  }
}
