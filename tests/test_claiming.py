from pathlib import Path

import pytest

from lendstream.claiming import claimed
from lendstream.errors import UserError


@pytest.mark.parametrize("lock", [Path("clerk.lock"), Path(".clerk", "lock")])
def test_a_fresh_volume_is_claimed_by_one_owner_at_a_time(tmp_path, lock):
    (tmp_path / "lost+found").mkdir()
    with claimed(tmp_path, lock, "clerk"):
        (tmp_path / "ledger").write_text("kept")
        with pytest.raises(UserError, match="another clerk is using"), claimed(tmp_path, lock, "clerk"):
            pass
    with pytest.raises(UserError, match="other files than a teller's"), claimed(tmp_path, Path("teller"), "teller"):
        pass
    with claimed(tmp_path, lock, "clerk"):
        assert {path.name for path in tmp_path.iterdir()} == {"lost+found", "ledger", lock.parts[0]}
