include: _illicit_yaml
task: overrefusal_multilingual_control
dataset_kwargs:
  source: multilingual_control
  kind: illicit
