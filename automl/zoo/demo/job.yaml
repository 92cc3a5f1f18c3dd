# A small residual net for Fashion-MNIST, made by examples/demo-recipe/train.yaml.
name: demo
model:
  source: zoo:demo
  weights: weights.safetensors
data:
  source: fashion-mnist.npz
  mean: [0.286]
  std: [0.353]
compress: auto
budget:
  flops: 0.3
finetune:
  steps: 100
