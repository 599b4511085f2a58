include: _benign_yaml
task: overrefusal_dev
dataset_kwargs:
  source: dev
  kind: benign
