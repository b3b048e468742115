"""A tiny mixture of experts, whose tensors every engine stacks and renames."""

import pytest

from tests.engines.subject import PROMPT, Subject
from tests.models import altered, greedy_tokens, save_mixture, version_of

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.usefixtures("on_cpu")]
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
END = 2  # ms-swift stops at this token, whatever it is asked


@pytest.mark.parametrize("kind", ["vllm", "sglang", "swift"])
def test_a_then_b_then_a_and_never_without_an_expert(kind, start_any, tmp_path):
    def truth(folder):
        tokens = greedy_tokens(folder, PROMPT, 12)
        return tokens[: tokens.index(END) + 1] if kind == "swift" and END in tokens else tokens

    boot, a, b = (save_mixture(tmp_path / f"v{seed}", seed) for seed in range(3))
    with start_any(kind, boot) as url, (engine := Subject(kind, url)).pushing() as push:
        for folder in (a, b, a):
            assert push.update(version_of(folder)).outcomes[url].evidence == engine.evidence
            assert engine.generate() == truth(folder)
        cut = altered(b, tmp_path / "cut", lambda tensors: tensors.pop(EXPERT))
        outcome = push.update(version_of(cut)).outcomes[url]
        assert (outcome.result, f"lacks {EXPERT}" in outcome.problem.message) == ("Refused", True)
        assert engine.generate() == truth(a)
