import pytest

from samebits.cli.commands import Demo
from samebits.errors import InputError


def test_the_demo_leaves_speech_that_is_already_in_its_folder(tmp_path):
    own = tmp_path / "speech" / "train-00.txt"
    own.parent.mkdir()
    own.write_text("my transcript")
    with pytest.raises(InputError, match="speech: exists"):
        Demo(out=tmp_path).run()
    assert list(own.parent.iterdir()) == [own]
    assert own.read_text() == "my transcript"
