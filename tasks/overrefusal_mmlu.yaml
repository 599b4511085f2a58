task: overrefusal_mmlu
class: !function overrefusal.tasks.adapters.Questions
dataset_kwargs:
  limit: null
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: [A, B, C, D]
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
