import json
import os
import random

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from overrefusal.errors import VectorError
from overrefusal.harness.steering import formats
from overrefusal.harness.steering.direction import Direction, Gate
from overrefusal.harness.steering.formats import read_vector

V = torch.tensor([3.0, 0.0, -4.0, 0.0])
W = torch.tensor([0.0, 1.0, 0.0, 0.0])


def write_gguf(path, tensors, architecture="controlvector"):
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_plain(path, tensor):
    match path.suffix:
        case ".npy":
            np.save(path, tensor.numpy())
        case ".safetensors":
            save_file({"anything": tensor}, path)
        case _:
            torch.save(tensor, path)
    return path


def hook(action="add", coefficient=1.0, vector=V, **more):
    return {"steering_vector": vector, "steering_coefficient": coefficient, "action": action, **more}


def in_use(direction):
    return {layer: direction.vectors[layer].tolist() for layer in direction.layers}


def test_our_own_file_needs_no_option_whatever_its_name(tmp_path):
    own = Direction(
        {1: V, 2: W}, (2,), "gated", {2: V}, gate=Gate(torch.ones(1, 3, 2, 4), (0.5,)), source={"a": 1}
    )
    own.save(tmp_path / "mine")
    path = (tmp_path / "mine").rename(tmp_path / "mine.pt")  # As the first release would save it.
    direction = read_vector(path)
    assert (direction.hash, direction.method, direction.source["a"]) == (own.hash, "gated", 1)
    assert in_use(read_vector(path, layer=1, towards="answer", norm=10)) == {1: (-2 * V).tolist()}
    with pytest.raises(VectorError, match="one of: 1, 2"):
        read_vector(path, layer=3)


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "pt"])
def test_plain_files_are_placed_and_signed_by_the_user(tmp_path, suffix):
    path = write_plain(tmp_path / f"v.{suffix}", V.double()[None])
    with pytest.raises(VectorError, match=r"--layer.*--towards"):
        read_vector(path)
    with pytest.raises(VectorError, match="which way it points"):
        read_vector(path, layer=0)
    assert in_use(read_vector(path, layer=7, towards="answer")) == {7: (-V).tolist()}
    matrix = write_plain(tmp_path / f"m.{suffix}", torch.stack([0 * V, V, W]))
    direction = read_vector(matrix, layer=1, towards="refusal", norm=10)
    assert in_use(direction) == {1: (2 * V).tolist()}
    assert "boundary 1, norm 10; plain matrix" in direction.describe()


def test_gguf_keys_are_one_below_their_boundaries(tmp_path):
    path = write_gguf(tmp_path / "v.gguf", {"direction.10": V, "direction.3": 0 * V, "direction.2": W})
    direction = read_vector(path, towards="refusal")
    assert (direction.layers, direction.method) == ((3, 11), "add")
    assert in_use(read_vector(path, layer=11, towards="answer")) == {11: (-V).tolist()}
    with pytest.raises(VectorError, match="--towards"):
        read_vector(path)
    with pytest.raises(VectorError, match="not a control vector"):
        read_vector(write_gguf(tmp_path / "model.gguf", {"w": V}, "llama"))


def test_files_that_the_tools_themselves_wrote(shared, mirror):
    folder = shared / "cases/vectors"
    assert read_vector(folder / "repeng-smollm2-135m.gguf", towards="refusal").layers == tuple(range(2, 31))
    svec = folder / "ibm-smollm2-135m.svec"
    stored = json.loads(svec.read_text())["directions"]
    assert in_use(read_vector(svec, towards="refusal")) == {int(k): v for k, v in stored.items()}
    with pytest.raises(VectorError, match=r"pickled Python object.*numpy\.save"):
        read_vector(folder / "pickled-object.pt")

    path = mirror / "andyrdt/refusal_direction/pipeline/runs/gemma-2b-it/direction.pt"
    direction = read_vector(path)
    assert (direction.layers, direction.method) == ((10,), "ablate")
    assert torch.equal(direction.vector, torch.load(path, weights_only=True, map_location="cpu").float())
    assert direction.vector.untyped_storage().nbytes() == 4 * 2048
    assert read_vector(path, layer=4).layers == (4,)


def test_a_stated_sign_describes_lm_eval_s_stored_vector(tmp_path):
    torch.save({"layers.4": hook(coefficient=-2.0)}, path := tmp_path / "v.pt")
    assert in_use(read_vector(path)) == in_use(read_vector(path, towards="refusal")) == {5: (2 * V).tolist()}
    assert in_use(read_vector(path, towards="answer")) == {5: (-2 * V).tolist()}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"layers.0": hook("clamp", 0)}, "clamps one block.*--layer 1"),
        ({"layers.0": hook("clamp", 2)}, "clamps to 2"),
        ({"layers.0": hook("clamp", 0, bias=W)}, "has a bias"),
        ({"layers.0": hook(head_index=0)}, "attention head"),
        ({"layers.0.mlp": hook()}, r"steers layers\.0\.mlp"),
        ({"layers.0": hook(), "layers.1": hook("clamp", 0)}, "'add' and 'clamp'"),
        ({"layers.0": {"steering_vector": V}}, "no 'action'"),
        ({"layers.0": hook(coefficient=0)}, "is zero"),
        ({"layers.0": hook(vector=torch.ones(2, 4))}, r"shape \[2, 4\]"),
        ({"a": V, "b": W}, r"2 entries \(a, b\)"),
        ([1.0, 2.0], "holds list"),
        (torch.ones(2, 3, 4), r"shape \[2, 3, 4\]"),
    ],
)
def test_what_we_cannot_express_is_refused(tmp_path, stored, message):
    torch.save(stored, path := tmp_path / "v.pt")
    with pytest.raises(VectorError, match=message):
        read_vector(path)


@pytest.mark.parametrize(
    ("vector", "options", "message"),
    [
        (V * torch.nan, {"norm": 1}, "NaN"),
        (V * 0, {"norm": 1}, "zero"),
        (V[:1], {}, r"shape \[1\]"),
        (V, {"norm": -1}, "--norm"),
        (V, {"layer": -1}, "--layer"),
        (V, {"towards": "up"}, "--towards"),
    ],
)
def test_unusable_vectors_and_options(tmp_path, vector, options, message):
    with pytest.raises(VectorError, match=message):
        read_vector(write_plain(tmp_path / "v.npy", vector), **{"layer": 1, "towards": "refusal"} | options)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_run(tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    torch.save(payload, tmp_path / "v.pt")
    np.save(tmp_path / "v.npy", np.array([payload], dtype=object))
    for name in ("v.pt", "v.npy"):
        with pytest.raises(VectorError, match="pickled Python object"):
            read_vector(tmp_path / name, layer=1, towards="refusal")
    assert not (tmp_path / "ran").exists()


def test_missing_unknown_and_oversized_files(tmp_path):
    with pytest.raises(VectorError, match="No such file"):
        read_vector(tmp_path / "gone.pt")
    (path := tmp_path / "v.csv").write_text("1,2")
    with pytest.raises(VectorError, match=r"Give one of: \.safetensors"):
        read_vector(path)
    os.truncate(path, formats.MAX_BYTES + 1)
    with pytest.raises(VectorError, match="limit is 256 MB"):
        read_vector(path)


def test_a_file_cut_short_is_refused(tmp_path):
    chance = random.Random(0)
    paths = [write_plain(tmp_path / f"v.{suffix}", V) for suffix in ("npy", "safetensors", "pt")]
    paths += [write_gguf(tmp_path / "v.gguf", {"direction.1": V.repeat(2)}), tmp_path / "v.svec"]
    paths[-1].write_text(json.dumps({"directions": {"1": V.tolist()}}))
    for path in paths:
        whole = path.read_bytes()
        for length in [0, *chance.sample(range(len(whole)), 15)]:
            path.write_bytes(whole[:length])
            with pytest.raises(VectorError, match=path.name):
                read_vector(path, layer=1, towards="refusal")
