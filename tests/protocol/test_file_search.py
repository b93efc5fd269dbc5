"""What one process finds out about a large file serves the others of its run."""

from testrunner.protocol import file_search


def test_a_large_file_is_searched_once_for_a_word_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(file_search, "scratch", str(tmp_path))
    in_a_new_process = file_search.file_holds.__wrapped__
    (library := tmp_path / "library.so").write_bytes(bytes(5 * 2**20) + b"FIRST")
    assert in_a_new_process(str(library), "FIRST") and not in_a_new_process(str(library), "LATER")

    library.write_bytes(bytes(5 * 2**20) + b"FIRST LATER OTHER")
    found = [in_a_new_process(str(library), word) for word in ("FIRST", "LATER", "OTHER")]
    assert found == [True, False, True]
