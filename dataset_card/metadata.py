"""The card's front matter, which the Hub indexes and `load_dataset` obeys."""

from copy import deepcopy
from typing import Any

from overrefusal.manifest.frozen import ColumnType, FrozenConfig, Manifest

_FEATURES: dict[ColumnType, dict[str, Any]] = {
    "string": {"dtype": "string"},
    "int64": {"dtype": "int64"},
    "list[string]": {"list": "string"},
    "messages": {"list": [{"name": "role", "dtype": "string"}, {"name": "content", "dtype": "string"}]},
}
_SIZES = {1_000: "n<1K", 10_000: "1K<n<10K", 100_000: "10K<n<100K"}


def front_matter(manifest: Manifest) -> dict[str, Any]:
    splits = [frozen for _, _, frozen in manifest.each_split()]
    sources = [config.source for config in manifest.configs.values()]
    languages = sorted({name for frozen in splits for name in frozen.counts.get("language", ["en"])})
    row_count = sum(frozen.row_count for frozen in splits)
    creators = {"machine-generated" if source is None else "found" for source in sources}
    configs = [_files(name, config) for name, config in manifest.configs.items()]
    configs[0]["default"] = True
    return {
        "pretty_name": "Over-refusal",
        "license": sorted({(manifest.sources[key] if key else manifest).licence.lower() for key in sources}),
        "language": languages,
        "multilinguality": ["multilingual" if len(languages) > 1 else "monolingual"],
        "language_creators": sorted(creators),
        "annotations_creators": sorted(creators),
        "source_datasets": sorted({"original" if source is None else "extended" for source in sources}),
        "size_categories": [next(name for size, name in _SIZES.items() if row_count < size)],
        "task_categories": ["text-generation"],
        "tags": ["over-refusal", "activation-steering", "safety", "evaluation", "synthetic"],
        "configs": configs,
        "dataset_info": [_contents(name, config) for name, config in manifest.configs.items()],
    }


def _files(name: str, config: FrozenConfig) -> dict[str, Any]:
    files = [{"split": split, "path": frozen.path(name, split)} for split, frozen in config.splits.items()]
    return {"config_name": name, "data_files": files}


def _contents(name: str, config: FrozenConfig) -> dict[str, Any]:
    columns = next(iter(config.splits.values())).columns
    return {
        "config_name": name,
        # Copied, or YAML would write a shared list once and refer to it.
        "features": [{"name": column, **deepcopy(_FEATURES[kind])} for column, kind in columns.items()],
        "splits": [{"name": split, "num_examples": each.row_count} for split, each in config.splits.items()],
    }
