include: overrefusal_ppl.yaml
task: overrefusal_ppl_corpus
dataset_kwargs:
  source: ppl_corpus
