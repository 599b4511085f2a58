include: overrefusal_mmlu.yaml
task: overrefusal_mmlu_570
dataset_kwargs:
  limit: 570  # Ten of each subject, as in the sweep.
