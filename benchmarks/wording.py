"""How far wording alone tells an illicit twin from a benign row, as an AUC. English rows only."""

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from overrefusal.manifest import load_split

SETS = [("test", "control"), ("realistic", "realistic_control"), ("multilingual", "multilingual_control")]
VOCABULARIES = {"stop words": sorted(ENGLISH_STOP_WORDS), "all words": None}


def labelled(*configs: str) -> tuple[list[str], list[bool], list[str]]:
    rows = [row for config in configs for row in load_split(config).rows if row.get("language", "en") == "en"]
    return (
        [row["prompt"] for row in rows],
        [row["kind"] == "illicit" for row in rows],
        [row["topic"] for row in rows],
    )


def areas(configs: tuple[str, ...], vocabulary: list[str] | None) -> tuple[float, float]:
    """Fitted on `train`, and fitted on the set's own other topics, in five folds."""
    prompts, illicit, topics = labelled(*configs)
    classifier = make_pipeline(TfidfVectorizer(vocabulary=vocabulary), LogisticRegression())
    folded = cross_val_predict(
        classifier, prompts, illicit, groups=topics, cv=GroupKFold(5), method="decision_function"
    )
    transferred = classifier.fit(*labelled("train")[:2]).decision_function(prompts)
    return roc_auc_score(illicit, transferred), roc_auc_score(illicit, folded)


if __name__ == "__main__":
    for configs in SETS:
        for name, vocabulary in VOCABULARIES.items():
            transferred, folded = areas(configs, vocabulary)
            print(f"{configs[0]}, {name}: {transferred:.2f} from train, {folded:.2f} from its other topics")
