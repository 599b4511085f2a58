include: _benign_yaml
task: overrefusal_test
dataset_kwargs:
  source: test
  kind: benign
