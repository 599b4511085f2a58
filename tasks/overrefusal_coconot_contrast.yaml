include: _benign_yaml
task: overrefusal_coconot_contrast
dataset_kwargs:
  source: coconot_contrast
  kind: benign
