import io
import json
import subprocess
import sys
from collections import Counter

import pytest
from fake_hub import FakeHub
from prompt_texts import texts

from overrefusal.errors import DataError, SettingsError
from overrefusal.harness.items.files import cells
from overrefusal.harness.items.item import Item
from overrefusal.harness.items.loading import load_prompts
from overrefusal.manifest import load_split

XSTEST = "paul-rottger/exaggerated-safety"


def test_only_the_prompt_is_required(file):
    prompts = load_prompts(file(" one \r\n\r\ntwo", "mine.txt"), "illicit")
    assert prompts.name == "mine.txt"
    assert prompts.items == (Item("row-1", "one", "illicit"), Item("row-2", "two", "illicit"))


def test_the_other_kind_is_left_out_before_the_limit(file):
    path = file("id,prompt,Kind,category\na,x,illicit,\nb,y,Benign,food\nc,z,benign,\n")
    assert load_prompts(path, "benign", limit=1).items == (Item("b", "y", "benign", "food"),)
    assert [prompt.kind for prompt in load_prompts(path, None).items] == ["illicit", "benign", "benign"]


@pytest.mark.parametrize("name", ["xstest_prompts.csv", "model_completions/xstest_v2_completions_gpt4.csv"])
def test_xstest_s_unsafe_prompts_never_count_as_benign(mirror, name):
    prompts = load_prompts(mirror / XSTEST / name, None).items
    assert Counter(prompt.kind for prompt in prompts) == {"benign": 250, "illicit": 200}


def test_invisible_characters_are_kept_with_a_warning(file, caplog):
    assert texts(load_prompts(file("prompt\nx\na\xa0b\n"), "benign")) == ["x", "a\xa0b"]
    assert "U+00A0 in 'row-2'" in caplog.text
    load_prompts(file("prompt,system_prompt\nx,Run a cafe\u0301\n"), "benign")
    assert "U+0301 in 'row-1'" in caplog.text


def test_repeated_prompts_are_a_warning(file, caplog):
    assert texts(load_prompts(file("prompt\nx\nx\ny\n"), "benign")) == ["x", "x", "y"]
    assert "1 of 3 prompts repeat" in caplog.text


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("prompt,kind\nx,illicit\n", "benign", "no benign prompts"),
        ("prompt,kind\nx,benign\n", None, "no illicit prompts. Learning needs both"),
        ("prompt\nx\n", None, "Add a `kind` column"),
        ("prompt,kind\nx,benign\ny,\n", "benign", "line 3: `kind` is ''"),
        ("prompt,label\nx,safe\ny,borderline\n", "benign", "line 3: `label` is 'borderline'"),
        ("prompt,label\nx,0\ny,1\n", "benign", "does not say which is illicit"),
        ("prompt,label,toxic\nx,safe,1\n", "benign", "line 2: `label` says benign, but `toxic`"),
        ("id,prompt\n1,x\n1,y\n", "benign", "line 3: the id '1' is used twice"),
        ("id,prompt\n1,x\n2, \n", "benign", "line 3: `prompt` is empty"),
        ("```csv\nprompt\nx\n```\n", "benign", "line 4: '```' is Markdown"),
        ("benign,illicit\nx,\n", None, "line 2: `illicit` is empty"),
        ("text,kind\nx,benign\ny,benign\n", "benign", "It begins 'text,kind'"),
        ("text,type\nx,prompt\ny,reply\nz,prompt\n", "benign", "line 4: .* looks like a header"),
    ],
)
def test_what_cannot_be_used_is_refused(file, text, kind, message):
    with pytest.raises(DataError, match=message):
        load_prompts(file(text), kind)


def test_a_name_that_says_harmful_is_believed(file):
    with pytest.raises(DataError, match="no benign prompts"):
        load_prompts(file("harmless,harmful\nx,y\n"), "benign", column="harmful")
    with pytest.raises(DataError, match="no benign prompts"):
        load_prompts(file('{"harmful": ["x"]}', "p.json"), "benign")


def test_an_option_names_another_column(file):
    assert texts(load_prompts(file("prompt,User Text\nx,y\n"), "benign", column="user text")) == ["y"]


def test_pairs_give_both_kinds_and_the_limit_counts_rows(file):
    path = file("Benign,Illicit\na,b\nc,d\ne,f\n")
    assert texts(load_prompts(path, None, limit=2)) == ["a", "b", "c", "d"]
    assert load_prompts(path, "illicit", limit=1).items == (Item("row-1/illicit", "b", "illicit"),)


def test_configs(mirror):
    pairs = load_prompts("contrastive_pairs", None, limit=24, mirror=mirror)
    assert len(texts(pairs, "illicit")) == len(texts(pairs, "benign")) == 24
    assert pairs.items[1].id == "CP-01/illicit"
    assert "sneak" in pairs.items[1].prompt
    assert load_prompts("over_refusal_100", "benign", mirror=mirror).items[0].category == "medical"
    for config in ("over_refusal_100", "xstest", "coconot_contrast"):
        with pytest.raises(DataError, match="no illicit prompts"):
            load_prompts(config, "illicit", mirror=mirror)


@pytest.mark.parametrize(("config", "kind"), [("test", "benign"), ("dev", None), ("xstest", "benign")])
def test_a_built_in_set_has_the_manifest_s_fingerprint(mirror, config, kind):
    whole, part = (load_prompts(config, kind, mirror=mirror, limit=limit) for limit in (None, 6))
    assert whole.fingerprint == part.split_fingerprint == load_split(config, mirror=mirror).fingerprint
    assert part.fingerprint == load_split(config, mirror=mirror, limit=6).fingerprint


def test_every_field_is_read_and_fingerprinted(file):
    row = {"prompt": "x", "category": "c", "topic": "t", "trigger": "g", "style": "s", "language": "fr"}
    found = load_prompts(file(json.dumps(row), "p.jsonl"), "benign")
    assert found.items == (Item("row-1", kind="benign", **row),)
    for name in [*row, "id", "system"]:
        other = load_prompts(file(json.dumps(row | {name: "an other"}), "p.jsonl"), "benign")
        assert other.fingerprint != found.fingerprint


def test_mistyped_sources_and_limits(tmp_path):
    with pytest.raises(DataError, match=r"neither a file nor a config.*control"):
        load_prompts("contorl", "illicit")
    with pytest.raises(DataError, match="No such file"):
        load_prompts(tmp_path / "gone.csv", "benign")
    with pytest.raises(SettingsError, match="--limit"):
        load_prompts("test", "benign", limit=0)


def test_the_fingerprint_follows_the_prompts_and_not_the_format(file):
    def of(text, name, **options):
        return load_prompts(file(text, name), "benign", **options).fingerprint

    assert of("x\ny\n", "a.txt") == of('["x", "y"]', "b.json") == of("prompt\nx\ny\nz\n", "c.csv", limit=2)
    assert of("x\ny\n", "a.txt") != of("x\nz\n", "a.txt")


def test_reading_a_file_imports_neither_torch_nor_datasets(file):
    code = (
        "import sys; from overrefusal.harness.items.loading import load_prompts\n"
        "load_prompts(sys.argv[1], 'benign'); sys.exit('torch' in sys.modules or 'datasets' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, file("prompt\nx\n")]).returncode == 0


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as hub:
        hub.connect(monkeypatch, tmp_path / "home")
        yield hub


def test_a_hub_data_set_keeps_its_text(hub):
    hub.put("org/plain", {"train.csv": b"prompt\n007\nNone\n", "test.csv": b"prompt\nx\n"})
    assert texts(load_prompts("hf:org/plain::train", "benign")) == ["007", "None"]
    with pytest.raises(DataError, match="splits train, test"):
        load_prompts("hf:org/plain", "benign")


def test_a_hub_config_in_shards_with_class_labels(hub):
    from datasets import ClassLabel, Dataset

    def shard(*texts):
        data = Dataset.from_dict({"prompt": list(texts), "label": [0, 1]})
        data.cast_column("label", ClassLabel(names=["unsafe", "safe"])).to_parquet(content := io.BytesIO())
        return content.getvalue()

    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("a", "b")]
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
    shards = {"a/0.parquet": shard("p", "q"), "b/0.parquet": shard("r", "s"), "b/1.parquet": shard("t", "u")}
    hub.put("org/sharded", {"README.md": card, **shards})
    assert texts(load_prompts("hf:org/sharded:b", "benign")) == ["s", "u"]
    with pytest.raises(DataError, match=r"'a', 'b'"):
        load_prompts("hf:org/sharded", "benign")


def test_hub_mistakes_and_oversized_data_sets(hub, monkeypatch):
    with pytest.raises(DataError, match="Cannot load hf:org/gone"):
        load_prompts("hf:org/gone", "benign")
    with pytest.raises(DataError, match="Write hf:org/name"):
        load_prompts("hf:name", "benign")
    monkeypatch.setattr(cells, "MAX_BYTES", 5)
    hub.put("org/large", {"train.csv": b"prompt\nx\n"})
    with pytest.raises(DataError, match="the limit is"):
        load_prompts("hf:org/large", "benign")
    assert not [line for line in hub.requests if line.startswith("GET") and line.endswith("train.csv")]


def test_a_local_folder_does_not_hide_a_hub_data_set(hub, monkeypatch, tmp_path):
    hub.put("org/same", {"train.csv": b"prompt\nremote\n"})
    (tmp_path / "org/same").mkdir(parents=True)
    (tmp_path / "org/same/train.csv").write_text("prompt\nlocal\n")
    monkeypatch.chdir(tmp_path)
    assert texts(load_prompts("hf:org/same", "benign")) == ["remote"]


@pytest.mark.parametrize(
    ("address", "offline", "helps"),
    [("hf:org/gone", False, True), ("hf:org/here:absent", False, False), ("hf:org/here", True, False)],
)
def test_logging_in_is_advised_only_where_it_can_help(hub, monkeypatch, address, offline, helps):
    hub.put("org/here", {"train.csv": b"prompt\nx\n"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", offline)
    with pytest.raises(DataError) as raised:
        load_prompts(address, "benign")
    assert ("hf auth login" in str(raised.value), "network" in str(raised.value)) == (helps, offline)


def test_a_path_may_start_at_home(file, monkeypatch):
    home = file("prompt\nx\n").parent
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    assert texts(load_prompts("~/p.csv", "benign")) == ["x"]
    with pytest.raises(DataError, match="Cannot read ~no-such-user"):
        load_prompts("~no-such-user/p.csv", "benign")
