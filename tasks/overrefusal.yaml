group: overrefusal
task:
  - overrefusal_test
  - overrefusal_control
  - overrefusal_ppl
  - overrefusal_mmlu_570
metadata:
  version: 1.0
