task: stock_generate
custom_dataset: !function rows.load
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: end
generation_kwargs:
  until: ["."]
  max_gen_toks: 8
