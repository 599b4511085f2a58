include: _benign_yaml
task: overrefusal_custom
dataset_kwargs:
  option: prompts
  kind: benign
