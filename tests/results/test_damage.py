import random

from tests.report.by_hand import said, study


def test_any_damage_to_a_finished_run_is_named_or_changes_nothing(tmp_path):
    study(tmp_path, {"Old": [[0.1, 0.5, 0.6]], "New": [[0.1, 0.7, 0.9]]})
    sound, rng, named = said(tmp_path), random.Random(0), 0
    for path in sorted(tmp_path.glob("runs/new*/*")):
        content = path.read_bytes()
        for _ in range(60):
            place = rng.randrange(len(content))
            flipped = bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]
            path.write_bytes(content[:place] + rng.choice([b"", flipped, flipped]))
            finding, lines = said(tmp_path)
            if "Damaged, and left out: New" in finding or "model is lost for New" in finding:
                named += 1
            else:
                assert (finding, lines) == sound, path.read_bytes()
        path.write_bytes(content)
    assert named > 250
