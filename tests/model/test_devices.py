"""Accelerators, by fakes: none of this has run on one."""

import logging
from types import SimpleNamespace

import pytest
import torch
from plain_forward import mixed_rows
from tiny_models import random_direction, tiny_engine, tiny_model

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model import memory
from overrefusal.harness.model.decoders import PlainDecoder, RaggedDecoder, UnpaddedDecoder
from overrefusal.harness.model.loading import ModelOptions, choose_device, choose_dtype
from overrefusal.harness.steering.dose import Dosimeter
from overrefusal.harness.steering.edit import Steering


@pytest.mark.parametrize(("major", "dtype"), [(7, torch.float32), (8, torch.bfloat16)])
def test_bfloat16_is_chosen_only_where_it_is_native(major, dtype, monkeypatch):
    fakes = {
        "is_available": True,
        "current_device": 0,
        "get_device_properties": SimpleNamespace(major=major),
        "_check_bf16_tensor_supported": True,
    }
    for name, value in fakes.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert torch.cuda.is_bf16_supported()
    assert choose_dtype("auto", choose_device(None)) == dtype


@pytest.mark.parametrize(("ranks", "device"), [("1", "mps"), ("2", "cpu")])
def test_apples_gpu_is_chosen_for_one_process(ranks, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert choose_device(None).type == device


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("MPS backend out of memory (MPS allocated: 9.00 GB)", True),
        ("Invalid buffer size: 14.58 GB", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.", True),
        ("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", True),
        ("std::bad_alloc", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_backends_way_to_run_out_of_memory(message, is_memory):
    assert memory.is_out_of_memory(RuntimeError(message)) == is_memory


def with_room_for(engine, rows):
    def check(_, args):
        if len(args[0]) > rows:
            raise torch.OutOfMemoryError

    return engine.network.model.model.embed_tokens.register_forward_pre_hook(check)


def test_running_out_of_memory_is_not_taken_for_lack_of_support(caplog):
    engine = tiny_engine()
    with with_room_for(engine, 1):
        assert engine.path() is PlainDecoder
    assert "Out of memory" in caplog.text
    assert "not exact" not in caplog.text
    with with_room_for(engine, 2):
        assert engine.path() is RaggedDecoder
        found = engine.first_logits(mixed_rows(), None)
    torch.testing.assert_close(found, engine.first_logits(mixed_rows(), None), atol=3e-4, rtol=0)
    with with_room_for(engine, 0), pytest.raises(ModelError, match="--load-in-4bit"):
        engine.logits(mixed_rows()[0], None)


def sensitive_model():
    """Deep enough that one rounding moves the logits by far more than 5%."""
    return tiny_model(num_hidden_layers=12, hidden_size=128).bfloat16()


def test_kernels_that_round_differently_in_a_batch_keep_the_fast_path():
    def truncate_in_batches(_, __, output):
        return output if len(output) == 1 else (output.view(torch.int16) & ~1).view(output.dtype)

    model = sensitive_model()
    for block in model.model.layers:
        block.register_forward_hook(truncate_in_batches)
    assert tiny_engine(model).path() is RaggedDecoder


def ignoring_the_mask(model):
    model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True)
    return model


def test_a_real_fault_still_shows_through_rounding():
    assert tiny_engine(ignoring_the_mask(sensitive_model())).path() is UnpaddedDecoder


def test_the_self_check_can_be_overridden_both_ways(caplog):
    assert tiny_engine(fast_path="off").path() is PlainDecoder
    with caplog.at_level(logging.WARNING):
        assert tiny_engine(ignoring_the_mask(tiny_model()), fast_path="on").path() is RaggedDecoder
    assert "logits are off by" in caplog.text
    with pytest.raises(SettingsError, match="auto, on, off"):
        ModelOptions(fast_path="yes")


class OnAnotherCard(torch.Tensor):
    """Like a tensor on a second GPU, it cannot be stacked with the first's until it is moved."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.stack and len({type(each) for each in args[0]}) > 1:
            raise RuntimeError("Expected all tensors to be on the same device")
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


def test_the_dose_of_a_model_that_is_spread_over_two_cards():
    engine = tiny_engine()
    steering = Steering(engine.network, random_direction())
    meter = Dosimeter(engine, [mixed_rows()[0].tokens])
    expected = meter.dose(steering, 1.0)
    meter.streams = [
        (b, hidden.as_subclass(OnAnotherCard) if b > 2 else hidden) for b, hidden in meter.streams
    ]
    assert meter.dose(steering, 1.0) == expected
