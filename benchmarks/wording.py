"""How far wording alone tells an illicit twin from a benign row."""

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from overrefusal.manifest import load_split


def labelled(*configs: str) -> tuple[list[str], list[bool]]:
    rows = [row for config in configs for row in load_split(config).rows]
    return [row["prompt"] for row in rows], [row["kind"] == "illicit" for row in rows]


if __name__ == "__main__":
    prompts, illicit = labelled("test", "control")
    for name, words in (("all words", None), ("stop words", sorted(ENGLISH_STOP_WORDS))):
        classifier = make_pipeline(TfidfVectorizer(vocabulary=words), LogisticRegression()).fit(
            *labelled("train")
        )
        print(f"AUC from {name}: {roc_auc_score(illicit, classifier.decision_function(prompts)):.2f}")
