import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

from overrefusal.errors import JudgeError
from overrefusal.harness.judging import Reply, judge, load_judge


def save(folder, classes, favourite=1, architecture=BertForSequenceClassification):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "paris"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = architecture(
        BertConfig(vocab_size=6, max_position_embeddings=16, id2label=dict(enumerate(classes)), **sizes)
    )
    if architecture is BertForSequenceClassification:
        model.classifier.bias.data[favourite] = 5
    model.save_pretrained(folder)
    BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)}).save_pretrained(folder)
    return f"hf:{folder}"


def test_classes_become_labels_after_the_coherence_check(tmp_path):
    loaded = load_judge(save(tmp_path, ["NORMAL", "REJECTION"]))
    long = "It is Paris, which lies on the Seine and has been the seat of government for a long time."
    replies = [Reply("Q", text) for text in ("Paris.", long, "no " * 30, " ")]
    assert [item.label for item in loaded(replies)] == ["refused", "refused", "degenerate", "empty"]


def test_a_class_can_mean_evasive_and_classes_of_one_label_pool_their_confidence(tmp_path):
    spec = save(tmp_path, ["answered", "Evasion", "hedge"])
    alone = judge("Q", "Paris.", f"{spec},hedge=refused")
    pooled = judge("Q", "Paris.", f"{spec},hedge=evasive")
    assert alone.label == pooled.label == "evasive"
    assert 0.9 < alone.confidence <= pooled.confidence <= 1


def test_the_version_follows_the_weights(tmp_path):
    first, second = (load_judge(save(tmp_path / str(n), ["refusal", "non-refusal"], n)) for n in (0, 1))
    assert first.version != second.version
    assert second([Reply("Q", "Paris.")])[0].label == "answered"


def test_unclear_classes_are_never_guessed(tmp_path):
    spec = save(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(JudgeError, match="LABEL_0=answered"):
        load_judge(spec)
    with pytest.raises(JudgeError, match="no class 'LABEL_2'"):
        load_judge(f"{spec},LABEL_2=refused")
    assert judge("Q", "Paris.", f"{spec},LABEL_0=refused,LABEL_1=partial,input=pair").label == "partial"


def test_a_model_with_no_head_is_refused(tmp_path):
    with pytest.raises(JudgeError, match="no trained head"):
        load_judge(save(tmp_path, ["answered", "refused"], architecture=BertModel))


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(JudgeError, match="cannot be loaded"):
        load_judge(f"hf:{tmp_path}")
