# A transformer from the hub (268 MB) on a CSV file. It needs automl-compress[hf]. From this folder:
#   python write_reviews.py
#   automl apply job.yaml uniform --out applied
# `automl search job.yaml --out searched` does better, and on a CPU takes much longer.
model:
  source: hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
data:
  source: reviews.csv  # Its labels are matched with the names in the model's config.
compress: channels
budget:
  flops: 0.6
export:
  formats: [pt2]
