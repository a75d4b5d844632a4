from pathlib import Path

from benchmarks import embedding
from tests.tiny_backbones import save_transformer


def test_the_embedding_benchmark_prints_a_row_for_its_images(monkeypatch, capsys):
    save_transformer(Path("tiny"), "dinov2")
    monkeypatch.setattr(embedding, "PER_FOLDER", {"hf:tiny": 1})
    monkeypatch.setattr("sys.argv", ["embedding"])
    monkeypatch.setenv("DOMAINBED_CACHE", "cache")  # so that the benchmark's own is undone
    embedding.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("| hf:tiny | 28 | ")
