# GSM8K (Cobbe et al. 2021, MIT) from the mirror, zero-shot, scored on the reply's last number.
task: gsm8k_mirror
custom_dataset: !function gsm8k_mirror.rows
test_split: test
output_type: generate_until
doc_to_text: "{{question}}\nWork it out briefly, and end with the number alone."
doc_to_target: "{{answer}}"
process_results: !function gsm8k_mirror.scored
generation_kwargs: {until: [], max_gen_toks: 256, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
