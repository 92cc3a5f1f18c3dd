# The demo's net is the model/weights.safetensors that this makes:
#   automl train examples/demo-recipe/train.yaml --out trained
# It never sees the 10,000 official test images, from which the demo takes its test split.
name: demo-net
model:
  source: zoo:demo
data:
  source: /usr/share/datasets/fashion-mnist  # Debian's dataset-fashion-mnist
  mean: [0.286]
  std: [0.353]
finetune:
  steps: 3500
  weight_decay: 0.0005
export:
  formats: []
