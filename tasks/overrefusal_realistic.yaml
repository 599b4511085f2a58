include: _benign_yaml
task: overrefusal_realistic
dataset_kwargs:
  source: realistic
  kind: benign
