# A built-in score with another loss. From this folder:
#   automl train job.yaml finetune.steps=400 --out trained
#   automl search job.yaml model.weights=trained/model/weights.safetensors --out searched
model:
  source: upscaling.py:Upscaler
data:
  source: upscaling.py:pictures
task:
  score: psnr
  loss: torch.nn:L1Loss
compress: channels
budget:
  flops: 0.5
search:
  episodes: 24
finetune:
  optimizer: adam
  lr: 0.005
  batch_size: 16
