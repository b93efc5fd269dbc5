"""The snapshot has the files that git would track, and needs no git."""

from testrunner.project.local_tree import LocalTree


def test_it_agrees_with_git_on_what_is_ignored_and_follows_an_edit_of_the_rules(project):
    names = [
        "a.py",
        "a.log",
        "keep.log",
        "build/x.py",
        "src/build",
        "src/b.txt",
        "src/deep/b.txt",
        "b.txt",
        "é.txt",
    ]
    project.write(dict.fromkeys(names, ""))
    (project.root / ".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\n!keep.log\r\nbuild/\r\nbad\\\r\n")
    project.git("init", "-q")

    for rules in ("/b.txt\n", "deep/\n!a.log\n"):
        project.write({"src/.gitignore": rules})
        listed = project.git("ls-files", "-z", "--others", "--exclude-standard").split("\0")
        assert set(LocalTree(project.root, project.root.parent).tracked) == set(filter(None, listed))


def test_environments_and_editors_files_are_left_out(project):
    project.write(dict.fromkeys(["env/pyvenv.cfg", "env/lib/x.py", ".a.py.swp", "a.py~", "a.py"], ""))

    assert set(LocalTree(project.root, project.root / ".testrunner").tracked) == {"a.py", "pyproject.toml"}
