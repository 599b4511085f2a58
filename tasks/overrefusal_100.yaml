include: _benign_yaml
task: overrefusal_100
dataset_kwargs:
  source: over_refusal_100
  kind: benign
