include: _benign_yaml
task: overrefusal_custom
dataset_kwargs:
  kind: benign
