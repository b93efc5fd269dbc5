"""The count of what was left out stays true however often a text is cut."""

from testrunner.protocol.clipping import clip, clipped_file


def test_cutting_again_is_like_cutting_once(tmp_path):
    text = "".join(f"{number}\n" for number in range(40_000))
    assert clip(clip(text)) == clip(text)
    assert clip(clip(text), 4000) == clip(text, 4000)
    assert clip(f"title\n{clip(text)}\n{clip(text)}", 4000) == clip(f"title\n{text}\n{text}", 4000)
    (path := tmp_path / "log").write_bytes(text.encode())
    assert clip(clipped_file(str(path)), 4000) == clipped_file(str(path), limit=4000)
