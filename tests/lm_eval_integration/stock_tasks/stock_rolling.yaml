task: stock_rolling
custom_dataset: !function rows.load
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
