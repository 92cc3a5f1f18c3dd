# Dict outputs, ragged targets, and a loss and score of your own. From this folder:
#   automl train job.yaml finetune.steps=300 --out trained
#   automl search job.yaml model.weights=trained/model/weights.safetensors --out searched
model:
  source: detector.py:Detector
data:
  source: detector.py:scenes
task:
  loss: scoring.py:loss
  score: scoring.py:MeanAP
  higher_is_better: true
  is_share: true
compress: channels
budget:
  flops: 0.5
search:
  episodes: 24
finetune:
  optimizer: adam
  lr: 0.01
  batch_size: 16
