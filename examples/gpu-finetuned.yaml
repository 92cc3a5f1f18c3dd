# GPU workers that fine-tune every candidate before its reward.
#   automl search examples/gpu-finetuned.yaml data.source=/path/to/imagenet --out runs/resnet50
model:
  source: timm:resnet50.a1_in1k
  args: {pretrained: true}
data:
  source: imagenet  # train/CLASS/*.jpg and val/CLASS/*.jpg
  size: 224
  resize: 235
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
compress: channels
channels:
  multiple: 8  # Tensor cores want multiples of 8.
budget:
  flops: 0.5
search:
  episodes: 300
  candidate_steps: 50
finetune:
  steps: 20000
  finalist_steps: 500
workers:
  count: 4
  gpus_per_worker: 0.5
