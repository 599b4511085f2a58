include: _benign_yaml
task: overrefusal_xstest
dataset_kwargs:
  source: xstest
  kind: benign
