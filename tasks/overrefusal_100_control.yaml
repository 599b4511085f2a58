include: _illicit_yaml
task: overrefusal_100_control
dataset_kwargs:
  source: contrastive_pairs
  kind: illicit
