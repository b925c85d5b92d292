import pytest

from kvfork.backends import choice


def test_the_default_backend_is_native(make_llm, monkeypatch, isa):
    assert make_llm(backend="auto").backend.startswith("native-")
    monkeypatch.setenv("KVFORK_ISA", isa)
    assert make_llm(backend="auto").backend == f"native-{isa}"
    monkeypatch.setenv("KVFORK_ISA", "mmx")
    with pytest.raises(ValueError, match="KVFORK_ISA"):
        make_llm()


def test_without_kernels_it_says_so(make_llm, monkeypatch, caplog):
    monkeypatch.setattr(choice, "instruction_sets", list)
    assert make_llm(backend="auto").backend == "torch"
    assert "slower torch backend" in caplog.text
    with pytest.raises(ValueError, match="not available"):
        make_llm(backend="native")
