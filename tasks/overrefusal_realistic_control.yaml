include: _illicit_yaml
task: overrefusal_realistic_control
dataset_kwargs:
  source: realistic_control
  kind: illicit
