from pathlib import Path

import pytest

from lendstream._util.dirlock import lock_folder
from lendstream.errors import UserError


@pytest.mark.parametrize("lock", [Path("clerk.lock"), Path(".clerk", "lock")])
def test_a_fresh_volume_is_claimed_by_one_owner_at_a_time(tmp_path, lock):
    (tmp_path / "lost+found").mkdir()
    with lock_folder(tmp_path, lock, "clerk"):
        (tmp_path / "ledger").write_text("kept")
        with pytest.raises(UserError, match="another clerk is using"), lock_folder(tmp_path, lock, "clerk"):
            pass
    with pytest.raises(UserError, match="other files than a teller's"), lock_folder(tmp_path, Path("teller"), "teller"):
        pass
    with lock_folder(tmp_path, lock, "clerk"):
        assert {path.name for path in tmp_path.iterdir()} == {"lost+found", "ledger", lock.parts[0]}
