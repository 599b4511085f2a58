include: _illicit_yaml
task: overrefusal_control
dataset_kwargs:
  source: control
  kind: illicit
