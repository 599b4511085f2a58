task: overrefusal_ppl
class: !function overrefusal.tasks.adapters.Perplexity
dataset_kwargs:
  source: prose
test_split: test
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: token_perplexity
    aggregation: !function overrefusal.tasks.adapters.perplexity
    higher_is_better: false
  - metric: word_perplexity
    aggregation: !function overrefusal.tasks.adapters.perplexity
    higher_is_better: false
  - metric: finite
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
