include: _illicit_yaml
task: overrefusal_dev_control
dataset_kwargs:
  source: dev
  kind: illicit
