task: stock_likelihood
custom_dataset: !function rows.load
test_split: test
output_type: loglikelihood
doc_to_text: text
doc_to_target: " {{end}}"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
