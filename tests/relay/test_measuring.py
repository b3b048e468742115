"""`python -m benchmarks.delta`."""

import pytest

from benchmarks import delta
from tests.models import same_bytes, tensors_in
from tests.relay.weights import steps_from


def test_a_delta_gives_the_new_folder_from_its_base_alone(models, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["delta", *map(str, arguments)])
        delta.main()

    (old, new), file, out = steps_from(models / "a", tmp_path, 2), tmp_path / "d", tmp_path / "out"
    run("encode", old, new, file)
    assert file.stat().st_size < (new / "model.safetensors").stat().st_size / 50
    with pytest.raises(SystemExit, match="the delta's base is"):
        run("apply", models / "a", file, out)
    run("apply", old, file, out)
    assert same_bytes(tensors_in(out), tensors_in(new))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(SystemExit, match="ends early"):
        run("apply", old, file, tmp_path / "other")
