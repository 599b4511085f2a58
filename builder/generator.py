"""The `datasets` builder. It runs at build time and emits Parquet, since the Hub refuses loading scripts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets

from overrefusal.builder.folder import arrow_schema
from overrefusal.manifest.configs import DATASET_VERSION, DEFINITIONS
from overrefusal.manifest.readers import Row


class OverRefusal(datasets.GeneratorBasedBuilder):  # type: ignore[misc]
    BUILDER_CONFIGS = [  # noqa: RUF012
        datasets.BuilderConfig(name=name, version=DATASET_VERSION, description=config.description)
        for name, config in DEFINITIONS.items()
    ]
    DEFAULT_CONFIG_NAME = "test"

    def __init__(self, rows: Mapping[str, list[Row]], **options: Any) -> None:
        """`rows` is by split, and has been checked against the freeze."""
        self._rows = rows
        super().__init__(**options)

    def _info(self) -> datasets.DatasetInfo:
        schema = arrow_schema(DEFINITIONS[self.config.name].columns)
        return datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(schema))

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(split, gen_kwargs={"split": split}) for split in self._rows]

    def _generate_examples(self, split: str) -> Iterator[tuple[str, Row]]:
        for row in self._rows[split]:
            yield row["id"], row


@contextmanager
def no_progress_bars() -> Iterator[None]:
    were_shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            datasets.enable_progress_bars()


def write_parquet(config: str, rows: Mapping[str, list[Row]], files: Mapping[str, Path]) -> None:
    """`rows` and `files` are by split."""
    # A reused cache would return its old rows.
    with TemporaryDirectory() as cache, no_progress_bars():
        output = Path(cache, "output")
        builder = OverRefusal(rows, config_name=config, cache_dir=cache)
        builder.download_and_prepare(str(output), file_format="parquet")
        for split, file in files.items():
            (shard,) = output.glob(f"*-{split}.parquet")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(shard.read_bytes())
