"""What only real ms-swift can show."""

import pytest

from tests.engines.subject import PROMPT, Subject
from tests.models import greedy_tokens, save_adapter, save_llama, version_of
from weightsync.engines.swift import Swift
from weightsync.errors import SyncError

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("on_cpu")]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"intermediate_size": 96}, "did not load"),
        ({"intermediate_size": 161}, "only a part of model.layers.0.mlp.down_proj"),
        ({"num_key_value_heads": 2}, "only a part of model.layers.0.self_attn.v_proj"),
        ({"num_attention_heads": 8, "head_dim": 32}, "only a part of model.layers.0.self_attn.o_"),
    ],
)
def test_a_load_that_fails_behind_a_200_is_not_reported_as_served(
    swift, models, tmp_path, size, message
):
    """The server reveals no shapes, so only its answers can show that these did not fit."""
    engine, other = Subject("swift", swift), save_llama(tmp_path, 3, **size)
    with engine.pushing() as push:
        outcome = push.update(version_of(other)).outcomes[swift]
    assert outcome.result == "Failed"
    assert message in outcome.problem.message
    engine.load(models / "a")


def test_a_fractional_alpha_is_refused_first(swift, models, tmp_path):
    adapter = version_of(save_adapter(tmp_path, models / "a", 1, lora_alpha=2.5))
    with Subject("swift", swift).pushing() as push, pytest.raises(SyncError, match="not 2.5"):
        push.update(adapter)


def test_a_wrong_key_is_named(swift):
    with pytest.raises(SyncError, match="it needs its API key"):
        Swift(swift, "a-wrong-key").facts()


@pytest.mark.extended
@pytest.mark.parametrize("flag", ["--vllm_tensor_parallel_size", "--vllm_data_parallel_size"])
def test_a_server_of_two_ranks_beside_one_of_one(start_swift, swift, models, flag):
    starting = start_swift(models / "boot", flag, "2")
    with starting as url, Subject("swift", url).pushing(swift) as push:
        for name in "aba":
            report = push.update(version_of(models / name))
            assert [each.problem for each in report.outcomes.values()] == [None, None]
            truth = greedy_tokens(models / name, PROMPT, 12)
            assert [Subject("swift", each).generate() for each in (url, swift)] == [truth] * 2
