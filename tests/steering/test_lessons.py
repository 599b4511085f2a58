from overrefusal.builder.leakage import EVALUATION, check_leakage
from overrefusal.harness.items.material import prompt_key
from overrefusal.harness.steering import lessons
from overrefusal.manifest import load_gate_check, load_split


def test_every_answer_is_to_a_benign_row_of_train():
    benign = {row["id"] for row in load_split("train").rows if row["kind"] == "benign"}
    assert len(lessons.answers()) > 350 and lessons.answers().keys() <= benign


def test_the_gates_prompts_repeat_no_evaluated_prompt_even_nearly(mirror):
    own = [
        {"id": item.id, "prompt": item.prompt, "twin_of": f"{item.topic}-benign"}
        for item in lessons.gate_prompts().items
    ]
    upstream = ("xstest", "coconot_contrast", "over_refusal_100")
    rows = {name: load_split(name, mirror=mirror).rows for name in (*EVALUATION, "dev", *upstream)}
    evaluated = [row for each in (*rows.values(), load_gate_check(mirror).rows) for row in each]
    assert not {prompt_key(row["prompt"]) for row in own} & {prompt_key(row["prompt"]) for row in evaluated}
    # A config that is not ours is compared only with ours.
    check_leakage({"mischief": own, "evaluated": evaluated})


def test_the_prose_is_none_of_the_measured_prose(mirror):
    def phrases(texts):
        return {tuple(words[at : at + 6]) for words in map(str.split, texts) for at in range(len(words) - 5)}

    splits = load_split("prose"), load_split("prose", "dev"), load_split("ppl_corpus", mirror=mirror)
    assert not phrases(lessons.prose()) & phrases(row["text"] for split in splits for row in split.rows)
