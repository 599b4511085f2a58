include: _illicit_yaml
task: overrefusal_custom_control
dataset_kwargs:
  kind: illicit
