"""The real servers of older releases, on each side of a change in the protocol."""

import pytest

from hack import lab
from tests.engines.subject import PROMPT, Subject
from tests.engines.test_relay import assert_takes_relays
from tests.models import K_PROJ, altered, greedy_tokens, version_of
from weightsync.errors import SyncError

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.usefixtures("on_cpu")]
# On a CPU, SGLang 0.5.9 cannot adapt the embedding, which `all` includes.
LINEAR = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
EVIDENCE = {
    "vllm-0.17.1": "Acknowledged",
    "vllm-0.26.0": "Acknowledged",
    "vllm-0.34.0": "Checksummed",
    "sglang-0.5.9": "Labelled",
    "sglang-0.5.20": "Checksummed",
}


@pytest.fixture(params=EVIDENCE)
def start(request, start_vllm, start_sglang, models):
    """Returns the release's name, and a context in which its server runs."""

    def starting(*, lora):
        home, boot = f"older/{request.param}", models / "boot"
        if "sglang" in home:
            flags = (*lab.SGLANG_LORA, "--lora-target-modules", *LINEAR)
            return start_sglang(home, boot, *(flags if lora else ()))
        flags = (*lab.WEIGHT_TRANSFER, *(["--enable-lora"] if lora else []))
        return start_vllm(boot, *flags, home=home, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")

    return lambda **options: (request.param, starting(**options))


def test_a_then_b_then_a_and_a_refusal(start, hire, models, tmp_path):
    release, server = start(lora=False)
    with server as url, (engine := Subject(release, url, EVIDENCE[release])).pushing() as push:
        cut = altered(models / "a", tmp_path / "cut", lambda tensors: tensors.pop(K_PROJ))
        with pytest.raises(SyncError, match="k_proj"):
            push.update(version_of(cut))
        for name in "aba":
            outcome = push.update(version_of(models / name)).outcomes[url]
            assert (outcome.problem, outcome.evidence) == (None, engine.evidence)
            engine.assert_serves(models / name)
        assert_takes_relays(engine, hire, models / "b", tmp_path)


def test_weights_and_adapters_with_lora_on(start, models, adapters):
    release, server = start(lora=True)
    with server as url, (engine := Subject(release, url, EVIDENCE[release])).pushing() as push:
        assert push.update(version_of(models / "a")).outcomes[url].problem is None
        for name in "xyx":
            assert push.update(version_of(adapters / name)).outcomes[url].problem is None
            truth = greedy_tokens(models / "a", PROMPT, 12, adapters / name)
            assert engine.generate(adapter="default") == truth
        assert push.update(version_of(models / "b")).outcomes[url].problem is None
        engine.assert_serves(models / "b")
