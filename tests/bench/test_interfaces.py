"""python -m bench.interfaces, on the tiny problem."""

import pytest

from bench import interfaces


def test_every_interface_agrees_and_has_its_row(capsys):
    interfaces.main(["--problems", "tiny", "--backend", "eager", "--rounds", "1"])
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[4:]]
    names = [name + mode for name in interfaces.interfaces(8, "cpu") for mode in ("", ", compiled")]
    assert [row[0] for row in rows] == ["C", *names]
    assert all(float(time) > 0 for row in rows for time in row[1:])


def test_a_wrong_result_is_not_timed(monkeypatch):
    wrong = {"no attention": interfaces.Interface(lambda q, k, v: q + v)}
    monkeypatch.setattr(interfaces, "interfaces", lambda *_: wrong)
    with pytest.raises(RuntimeError, match=r"no attention.* differ by"):
        interfaces.main(["--problems", "tiny", "--backend", "eager"])
