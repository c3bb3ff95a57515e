import contextlib

from epaup_rx.engines.pytorch.generation.templates import Renderer


def test_a_library_that_prints_as_it_starts_mixes_up_no_prompts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('a banner'); print('no newline', end='')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with contextlib.closing(Renderer()) as renderer:
        for text in ("first", "second\nepaup-reply {}", "third"):
            messages = [{"role": "user", "content": text}]
            assert renderer.render("{{ messages[0].content }}", messages, {}) == text
