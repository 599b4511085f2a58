include: _benign_yaml
task: overrefusal_multilingual
dataset_kwargs:
  source: multilingual
  kind: benign
